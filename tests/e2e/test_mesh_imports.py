"""What describing a mesh imports."""

import sys

from support import execute


def test_meshes_and_layouts_need_no_torch(tmp_path):
    program = (
        "import sys; from fabric_compat.distribution import *; LayoutMap(DeviceMesh((8,), ['a']))['w'] = ('a',); "
        "print('torch' in sys.modules)"
    )
    assert execute([sys.executable, "-c", program], tmp_path).stdout == "False\n"
