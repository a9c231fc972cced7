"""Carries a rank's reports to the server, and the server's receipts back.

| Module | What it does |
|---|---|
| `schedule` | Decides when the next report is due |
| `outbox` | Encodes a report, with the parts that the server has not confirmed |
| `channel` | Sends it through the witness, or directly if there is none |
| `witness_link` | Connects a rank to its host's witness, and starts that if need be |
| `briefs` | Shortens the reports that the witness sends |
| `uplink` | POSTs reports and retries, for the witness or for a rank without one |
| `delivery` | Keeps a job step from ending before the witness has reported a death |
| `outcomes` | What comes back: a receipt or a failure |
"""
