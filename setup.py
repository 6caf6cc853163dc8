import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

native = runpy.run_path(str(Path(__file__).with_name("native_build.py")))
LIBRARIES = native["package_libraries"]()


class BuildWithNinja(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """Kernel libraries are loaded by torch and use no Python, so they carry no ABI tag."""
        if fullname.endswith("_text"):
            return super().get_ext_filename(fullname)
        return str(Path(*fullname.split("."))) + ".so"

    def build_extensions(self) -> None:
        built = native["build"](LIBRARIES)
        for extension, path in zip(self.extensions, built, strict=True):
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.copy_file(str(path), str(target))


setup(
    ext_modules=[Extension(f"torchx_ops._{library.name}", []) for library in LIBRARIES],
    cmdclass={"build_ext": BuildWithNinja},
)
