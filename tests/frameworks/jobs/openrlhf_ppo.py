import ray
from openrlhf_parts import CriticModelActor, PPOTrainer, RayActorGroup

ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8)
critic = RayActorGroup(2, 1, ray.remote(CriticModelActor), num_gpus_per_actor=0)
ray.get(ray.remote(PPOTrainer).remote(critic).fit.remote())
