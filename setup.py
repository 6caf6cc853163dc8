import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

native = runpy.run_path(str(Path(__file__).with_name("native_build.py")))
LIBRARIES = native["package_libraries"]()


class BuildWithNinja(build_ext):
    """The libraries are loaded by torch and use no Python, so their names carry no ABI tag."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extensions(self) -> None:
        built = native["build"](LIBRARIES)
        for extension, path in zip(self.extensions, built, strict=True):
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(path), str(target))


setup(
    ext_modules=[
        Extension(f"torchx_ops._{library.name}", [], py_limited_api=True) for library in LIBRARIES
    ],
    cmdclass={"build_ext": BuildWithNinja},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
