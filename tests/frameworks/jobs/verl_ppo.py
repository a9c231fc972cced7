"""verl's shape: a driver, a task runner with verl's timers and logger, and a worker group."""

import ray


@ray.remote(num_cpus=0)
class TaskRunner:
    def run(self):
        from types import SimpleNamespace

        import faults
        from omegaconf import OmegaConf
        from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
        from verl.single_controller.ray.base import create_colocated_worker_cls
        from verl.utils.debug import marked_timer
        from verl.utils.tracking import Tracking
        from verl.workers.config import TrainingWorkerConfig
        from verl_workers import Critic

        config = TrainingWorkerConfig(
            model_type="value_model",
            model_config=OmegaConf.create({}),
            engine_config=SimpleNamespace(strategy="tiny"),
        )
        workers = create_colocated_worker_cls(
            {"critic": RayClassWithInitArgs(ray.remote(Critic), config=config)}
        )
        pool = RayResourcePool([2], use_gpu=False, max_colocate_count=1)
        critic = RayWorkerGroup(pool, workers).spawn(["critic"])["critic"]
        logger = Tracking("project", "experiment", "console")
        for step in range(1, 10):
            if step == 4:  # A killed actor loses what it has not yet reported.
                faults.wait_for_file("checked")
            timings = {}
            with marked_timer("step", timings), marked_timer("update_critic", timings):
                critic.update(step)
            assert timings["update_critic"] > 0
            logger.log(data={"critic/vf_loss": 0.75, "perf/throughput": 99.0}, step=step)


ray.init(num_cpus=3, include_dashboard=False, object_store_memory=10**8)
ray.get(TaskRunner.remote().run.remote())
