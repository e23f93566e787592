from tests.runtime.model.cuda import compiling


def test_every_kernel_compiles_at_load_for_the_newest_gpu(tmp_path):
    """The stub driver's tests compile for sm_75, 86 and 90."""
    grouped = "--layouts", "int4_k", "int6_k", "nvfp4", "--rows", 1, 16
    compiling.assert_sound(compiling.compile_elsewhere(tmp_path, 120, *grouped), (120,))


def test_no_wgmma_outlives_its_loop_iteration_on_hopper(tmp_path):
    reports = compiling.compile_elsewhere(tmp_path, 90, "--layouts", "int6_k", "--rows", 16, 128)
    compiling.assert_sound(reports, (90,))
    assert {r["kernel"] for r in reports if r["wgmma_hazard"] is False} == {"_multiply", "_attend"}
