"""A policy that Stable-Baselines3 trained holds its optimizer and its last distribution."""

import io

import stable_baselines3
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

import torch_ext
from torch_ext.frozen import FrozenLayer


class Recurrent(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 32)
        self.gru = torch.nn.GRU(1, 32, batch_first=True)

    def forward(self, observations):
        return self.gru(observations[..., None])[1][0]


def test_a_trained_policy_freezes():
    options = {"features_extractor_class": Recurrent}
    agent = stable_baselines3.PPO(
        "MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, policy_kwargs=options, device="cpu"
    )
    policy, x = agent.learn(128).policy, torch.randn(16, 4)
    frozen = torch_ext.freeze(policy)
    assert isinstance(frozen.features_extractor.gru, FrozenLayer)
    torch.testing.assert_close(frozen(x, deterministic=True), policy.eval()(x, deterministic=True))
    actions = [each.predict(x.numpy(), deterministic=True)[0] for each in (frozen, policy)]
    assert (actions[0] == actions[1]).all()
    torch.save(frozen, file := io.BytesIO())
    assert b"exp_avg" not in file.getvalue() and policy.optimizer.state
    agent.learn(64)
