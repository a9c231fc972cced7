"""The witness: a small process beside a host's ranks, which reports what they cannot.

A rank reports from a Python thread. That thread cannot run once the process has crashed, been
killed or been stopped, or while native code holds the GIL. The server would see only silence, and
could not tell these cases from each other or from a network failure. So on Linux the first rank on
each host starts a witness, which serves the ranks of one launch and user. They send it their
reports, and it relays them in one POST, with their GPUs' health added. When a rank dies or falls
silent, the witness sends that rank's latest report again, with what it can see from outside: the
signal or exit code, the stack and the last output, or the reason for the freeze. It exits soon
after the last rank. If it cannot start or is killed, ranks report to the server directly.

| Module | What it does |
|---|---|
| `serve` | The main loop |
| `watched` | Relays one rank's reports, and notices its death or freeze |
| `stops` | Announces that a rank of a huge world has stopped |
| `death` | Works out how a rank died, from the files that `agent/crash_files/` prepared |
| `last_moments` | Adds the steps and spans that a rank had no time to send |
| `silence` | Says why a rank sends nothing, and whether it works meanwhile |
| `pyspy`, `children` | Take the stack of a frozen rank, and of a child that a rank waits for |
| `gpus`, `nvml` | Sample the GPUs |

The rank's end of the connection, and the protocol, are in `agent/transport/witness_link.py`.
"""
