import jax
from hypothesis import HealthCheck, settings

# Eight CPU devices let the sharding tests run anywhere.
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
