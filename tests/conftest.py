import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


@pytest.fixture(scope="module", autouse=True)
def reuse_compiled_programs(request, tmp_path_factory):
    """Each run compiles afresh, and the tests of these folders run one problem many times."""
    repeats = request.path.parent.name in ("training", "cli", "federated")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    folder = str(tmp_path_factory.getbasetemp() / "compiled")
    compilation_cache.set_cache_dir(folder if repeats else None)
    compilation_cache.reset_cache()
