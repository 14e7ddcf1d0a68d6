"""A project outside the checkout that has installed the TypeScript client from `npm pack`."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.client.scenarios import FOLDER
from tests.support.system import program

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "clients" / "typescript"
MODULES = PACKAGE / "node_modules"


class Project:
    """It holds the package's tests, its example and the manual's, compiled against the installed package."""

    def __init__(self, folder):
        self.folder = folder
        self.node = program("node", "nodejs")
        self.newer_node = shutil.which("node", path=ROOT / ".tools" / "node" / "bin") or self.node
        """For the AI SDK. `.ci/run` installs it where the machine's own Node is older than the SDK asks for."""

    @contextlib.asynccontextmanager
    async def start(self, *arguments, node=None, **env):
        """Nothing is taken over from the environment, so no provider's key or proxy can be used."""
        command, env = [node or self.node, *arguments], {"SCENARIOS": str(FOLDER), **env}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(*command, cwd=self.folder, env=env, **pipes)
        try:
            async with asyncio.timeout(120):
                yield process
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()

    async def run(self, *arguments, **settings):
        """Its output. It must succeed."""
        async with self.start(*arguments, **settings) as process:
            output = (await process.communicate())[0].decode()
        if process.returncode:
            pytest.fail(output, pytrace=False)
        return output


def run(folder, *command):
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    npm = program("npm")
    if not MODULES.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"run `npm install` in {PACKAGE}")
    source, folder = tmp_path_factory.mktemp("source") / "package", tmp_path_factory.mktemp("project")
    shutil.copytree(PACKAGE, source, ignore=shutil.ignore_patterns("node_modules", "dist", "build"))
    (source / "node_modules").symlink_to(MODULES)
    run(source, npm, "pack", "--offline", "--pack-destination", folder)

    (folder / "package.json").write_text('{"type": "module"}')
    run(folder, npm, "install", "--offline", "--no-audit", *folder.glob("*.tgz"))
    assert [path.name for path in folder.glob("node_modules/[!.]*")] == ["callgate-client"]
    for name in ("ai", "@types"):
        (folder / "node_modules" / name).symlink_to(MODULES / name)

    for name in ("test", "examples"):
        shutil.copytree(PACKAGE / name, folder / name)
    blocks = (ROOT / "docs" / "typescript.md").read_text().split("```ts\n")[1:]
    for number, block in enumerate(blocks):
        (folder / "examples" / f"manual-{number}.ts").write_text(block.partition("```")[0])
    settings = json.loads((PACKAGE / "tsconfig.json").read_text())
    del settings["compilerOptions"]["paths"]  # they lead to the source
    (folder / "tsconfig.json").write_text(json.dumps(settings))
    run(folder, MODULES / ".bin" / "tsc")
    return Project(folder)
