"""The build hook that compiles the native gate. Without a compiler, the Python gate serves."""

import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension


class BuildGate(BuildHookInterface):
    def initialize(self, version, build_data):
        self.scratch = tempfile.TemporaryDirectory()
        gate = Extension("device_thread._gate", ["device_thread/_gate.c"], optional=True)
        build = Distribution({"ext_modules": [gate]}).get_command_obj("build_ext")
        build.build_temp, build.force = self.scratch.name, True
        build.build_lib = self.root if version == "editable" else self.scratch.name
        build.ensure_finalized()
        build.run()
        name = build.get_ext_filename(gate.name)
        if (library := Path(self.scratch.name, name)).exists():
            build_data["force_include"][str(library)] = name
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
