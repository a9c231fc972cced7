"""Plays training jobs that do not exist, and sends their reports as real agents would.

It serves `rankpulse simulate`, `rankpulse demo`, tests and benchmarks, and needs no torch or GPU.
`layout` gives each rank its process groups and the calls of one step, as in a Megatron job. A fault
holds up the culprit at one of those calls. `execution` then runs all ranks' calls until none can
finish, so the waits spread through the groups by the rules of collectives and are not scripted.
`job`, `groups` and `health` turn the result into each rank's state at any moment. From there on the
agent's own code takes over: `hosts` gives the states to its outbox and follows its schedule, and
`player` posts them as the witness's briefs.

The states are a model, which a test holds against a real job's. It shows how the server and the
rules behave at scale, but not that an agent sees the same on real hardware.
"""
