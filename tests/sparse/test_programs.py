import pytest

from tests.sparse import programs


@pytest.mark.slow
@pytest.mark.usefixtures("x64", "standard_promotion")
def test_generated_programs_get_jaxs_loss_aux_and_gradient():
    runs = {programs.check(seed) for seed in range(41)}
    assert {how for how, sparse in runs if sparse} == {"jit", "traced", "eager"}
