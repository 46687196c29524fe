"""The shortest useful loop. Afterwards, try `tpuobs show latest`."""

import jax
import jax.numpy as jnp

import tpuobs


@jax.jit
def train_step(weights, inputs):
    def loss_of(weights):
        return jnp.mean((inputs @ weights - inputs) ** 2)

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    return weights - 5.0 * gradients, {"loss": loss}


loader = (jax.random.normal(jax.random.key(seed), (2048, 512)) for seed in range(200))
weights = jnp.zeros((512, 512))

with tpuobs.run("identity", config={"learning_rate": 5.0}, examples_per_step=2048) as run:
    for step, batch in enumerate(run.batches(loader)):
        with run.step(step):
            weights, metrics = train_step(weights, batch)
            run.log(metrics)  # still being computed; this returns at once
