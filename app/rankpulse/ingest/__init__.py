"""Stores the agents' reports, and decides which job, attempt, world and rank each belongs to.

`writer` queues requests in `lanes`, by what `senders` knows of them, and commits them in batches as
`arrivals`. Within a commit, `reports` does the storing: it finds each report's rank through
`rank_lookup`, and writes through `changes` and `step_blocks`. A process that is new goes through
`placement`, `attempts` and `standby`. `listening` records since when reports have been stored
without a break, and `cadence` sets the pace of briefs.
"""
