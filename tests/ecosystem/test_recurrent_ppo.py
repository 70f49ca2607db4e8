"""The manual's policy for RecurrentPPO is the library's own."""

import torch
from manual import ROOT, run_page
from sb3_contrib.ppo_recurrent import MlpLstmPolicy


def test_the_recipe_gives_the_library_s_values_and_gradients():
    page = ROOT / "docs/ppo.md"
    agent = run_page(page.read_text("utf-8"), page)["agent"]
    theirs = MlpLstmPolicy(agent.observation_space, agent.action_space, agent.lr_schedule)
    theirs.load_state_dict(agent.policy.state_dict())
    batch = next(agent.rollout_buffer.get(128))
    assert batch.episode_starts.sum() > 1
    batch.episode_starts[3] = 1  # the buffer itself cuts its sequences at each start

    def results(policy):
        given = batch.observations, batch.actions.long().flatten(), batch.lstm_states
        values = policy.evaluate_actions(*given, batch.episode_starts)
        return values, torch.autograd.grad(sum(map(torch.mean, values)), [*policy.parameters()])

    torch.testing.assert_close(results(agent.policy), results(theirs))
