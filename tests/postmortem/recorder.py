"""Writes dumps in the format of NCCL's Flight Recorder, which needs a GPU to write its own."""

import json
import pickle

FRAMES = [
    {"name": "all_reduce", "filename": "/site-packages/torch/distributed_c10d.py", "line": 2810},
    {"name": "train_step", "filename": "/job/train.py", "line": 71},
]


class Recorder:
    def __init__(self, rank, groups):
        """`groups` maps names to members. "0" is the default group."""
        self.rank, self.entries, self.status = rank, [], {}
        self._groups = {name: list(ranks) for name, ranks in groups.items() if rank in ranks}
        self._counts = {name: [0, 0] for name in self._groups}

    def issue(self, group="0", name="all_reduce", done=True, size=1024, times=1):
        is_p2p, counts = name.startswith(("send", "recv")), self._counts[group]
        group_id = list(self._groups).index(group)
        status = self.status.setdefault(str(group_id), {"last_completed_collective": -1})
        for _ in range(times):
            counts[is_p2p] += 1
            status["last_enqueued_collective"] = counts[is_p2p]
            if done:
                status["last_completed_collective"] = counts[is_p2p]
            self.entries.append(
                {
                    "record_id": len(self.entries),
                    "pg_id": group_id,
                    "process_group": (group, _description(group)),
                    "thread_name": "python",
                    "thread_id": "1",
                    "collective_seq_id": counts[0],
                    "p2p_seq_id": counts[1],
                    "op_id": sum(counts),
                    "profiling_name": f"nccl:{name}",
                    "time_created_ns": 1_700_000_000 * 10**9 + len(self.entries) * 10**6,
                    "input_sizes": [[size]],
                    "input_dtypes": ["Float"],
                    "output_sizes": [[size]],
                    "output_dtypes": ["Float"],
                    "state": "completed" if done else "scheduled",
                    "time_discovered_started_ns": None,
                    "time_discovered_completed_ns": None,
                    "retired": done,
                    "timeout_ms": 600_000,
                    "is_p2p": is_p2p,
                    "frames": FRAMES,
                }
            )
        return self

    def write(self, folder, as_json=False, only_active=False):
        data = {
            "version": "2.10",
            "comm_lib_version": "2.27.5",
            "pg_config": {
                name: {"name": name, "desc": _description(name), "ranks": str(ranks)}
                for name, ranks in self._groups.items()
            },
            "pg_status": self.status,
            "entries": [entry for entry in self.entries if not (only_active and entry["retired"])],
        }
        if as_json:
            data["pg_status"] = {
                key: {name: str(value) for name, value in status.items()}
                for key, status in self.status.items()
            }
        path = folder / f"nccl_trace_rank_{self.rank}"
        path.write_bytes(json.dumps(data).encode() if as_json else pickle.dumps(data, protocol=2))
        return path


def _description(group):
    return "default_pg" if group == "0" else "TENSOR_MODEL_PARALLEL_GROUP"
