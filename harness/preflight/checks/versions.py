"""torch_xla, and what must match it: torch, Python and the system's libraries."""

import re
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from harness.preflight.checks.base import (
    Case,
    Findings,
    check,
    fail,
    fail_if,
    listed,
    ok,
    skip,
    warn,
)
from harness.preflight.releases import Build, dotted, is_nightly, releases, series_of

NO_TORCH_XLA = skip("no torch_xla release to compare with")
# Up to here the default wheels use the old C++ string ABI, and `cxx11` builds the new one.
_LAST_WITH_TWO_ABIS = (2, 6)
_OLDEST_FOR_RUNS = (2, 8)


def _pair(series: tuple[int, int]) -> tuple[str, str]:
    return f"torch=={dotted(series)}.*", f"torch-xla=={dotted(series)}.*"


@check("versions.torch")
def torch(case: Case) -> Findings:
    """torch and torch_xla are installed, and come from the same release, channel and C++ ABI.
    No wheel of torch_xla declares torch, so `pip check` cannot see this."""
    torch, xla, build = (
        case.facts.package("torch"),
        case.facts.package("torch-xla"),
        case.facts.build,
    )
    if not torch:
        fix = case.install(*_pair(build.series if build else max(releases())))
        yield fail("torch is not installed", "Nothing can run without it.", fix)
    elif not xla and case.on_xla:
        series = series_of(torch.parsed) if torch.parsed else None
        fix = case.install(*_pair(series if series in releases() else max(releases())))
        yield fail(
            f"torch_xla is not installed beside {torch}",
            "The XLA backend needs it.",
            f"{fix}, or use runtime.backend=eager",
        )
    elif not xla:
        yield ok(f"{torch}; the eager backend needs no torch_xla")
    elif not build or not torch.parsed:
        yield warn(
            f"cannot tell the releases of {torch} and torch_xla {xla.version}",
            "They work together only if both come from the same release.",
            case.install(*_pair(max(releases()))),
        )
    else:
        yield from _compare(case, torch.parsed, build)


def _compare(case: Case, torch: Version, build: Build) -> Findings:
    both = f"torch {torch} and {build}"
    series = build.series
    if series_of(torch) != series:
        fix = case.install(*_pair(series)[: 1 if build.is_listed else 2])
        if series_of(torch) in releases() and series_of(torch) > (2, 0):
            fix += f", or keep torch: {case.install(_pair(series_of(torch))[1])}"
        yield fail_if(
            case.on_xla,
            f"{both} do not match: {build} needs torch {dotted(series)}",
            "torch_xla is compiled against one torch release. With any other, `import torch_xla` "
            'dies on "undefined symbol".',
            fix,
        )
    elif series <= _LAST_WITH_TWO_ABIS and _is_cxx11(torch) != _is_cxx11(build.version):
        yield fail_if(
            case.on_xla,
            f"{both} do not match: only one is a cxx11 build",
            'With two C++ ABIs, `import torch_xla` dies on "undefined symbol".',
            case.install("--force-reinstall", *_pair(series)),
        )
    elif is_nightly(torch) != is_nightly(build.version) or _nights_differ(torch, build.version):
        yield warn(
            f"{both} are not from the same build",
            'A nightly fits only the torch of its day. Otherwise it may die on "undefined symbol".',
            f"Install both nightlies of one date, or {case.install(*_pair(series))}",
        )
    yield ok(f"{both} match")


def _is_cxx11(version: Version) -> bool:
    return "cxx11" in (version.local or "")


def _nights_differ(one: Version, other: Version) -> bool:
    return bool(one.dev and other.dev and one.dev != other.dev)


@check("versions.release")
def release(case: Case) -> Findings:
    """The torch_xla release is in the version table. Any other is a warning, and is judged by
    the nearest earlier row."""
    build = case.facts.build
    if not build:
        yield NO_TORCH_XLA
        return
    known = f"{dotted(min(releases()))} to {dotted(max(releases()))}"
    newest = case.install(*_pair(max(releases())))
    if not build.is_listed:
        relation = "newer than" if build.series > max(releases()) else "not in"
        yield warn(
            f"{build} is {relation} the version table ({known})",
            "Its needs are taken from the nearest release, and may differ.",
            f"Upgrade xla-harness, or {newest}",
        )
    runs_here = case.config.recipe and case.facts.python.is_ours and case.on_xla
    if runs_here and build.series < _OLDEST_FOR_RUNS:
        yield warn(
            f"{build} is older than {dotted(_OLDEST_FOR_RUNS)}",
            "The harness examines this release, but its recipes are not tested on it.",
            newest,
        )
    yield ok(f"{build} is in the version table")


@check("versions.python")
def python(case: Case) -> Findings:
    """This Python is one that the installed torch_xla was built for."""
    build, version = case.facts.build, case.facts.python.version
    if not build:
        yield NO_TORCH_XLA
        return
    oldest, newest = build.release.python
    fix = f"Make the environment anew with Python {newest}: python{newest} -m venv venv"
    files = " ".join(case.facts.libraries.extensions)
    built_for = {f"3.{minor}" for minor in re.findall(r"cpython-3(\d+)", files)}
    if built_for and dotted(series_of(version)) not in built_for:
        yield fail_if(
            case.on_xla,
            f"{build} was built for Python {listed(sorted(built_for))}, and this is {version}",
            "The import fails with \"No module named '_XLAC'\".",
            case.install("--force-reinstall", "--no-deps", f"torch-xla=={build.version.public}"),
        )
    elif excluded := _excluding(case, version):
        yield fail_if(case.on_xla, excluded, "It was installed by another interpreter.", fix)
    elif build.is_listed and not Version(oldest) <= Version(dotted(series_of(version))) <= Version(
        newest
    ):
        yield warn(
            f"{build} has wheels for Python {oldest} to {newest}, and this is {version}",
            "Only a build from source can work here.",
            fix,
        )
    yield ok(f"Python {version} suits {build}")


def _excluding(case: Case, python: Version) -> str | None:
    for package in map(case.facts.package, ("torch", "torch-xla")):
        try:
            if package and python.base_version not in SpecifierSet(package.requires_python or ""):
                return f"{package} needs Python {package.requires_python}, and this is {python}"
        except InvalidSpecifier:
            continue
    return None


def _newest_within(field: str, have: Version) -> tuple[int, int] | None:
    """The newest release whose need of glibc or glibcxx is met."""
    needs = {series: getattr(row, field) for series, row in releases().items()}
    return max(
        (series for series, need in needs.items() if need and Version(need) <= have), default=None
    )


@check("versions.glibc")
def glibc(case: Case) -> Findings:
    """The C library is as new as torch_xla's extension needs, which is newer than the wheel's
    tag says."""
    build, have = case.facts.build, case.facts.python.glibc
    if not build:
        yield NO_TORCH_XLA
    elif not build.release.glibc:
        yield skip(f"the glibc that {build} needs is not known")
    elif not have or not (number := re.match(r"\d+\.\d+", have)):
        yield skip("the interpreter reports no glibc version")
    elif Version(number[0]) < Version(build.release.glibc):
        older = _newest_within("glibc", Version(number[0]))
        yield fail_if(
            case.on_xla,
            f"glibc is {have}, and {build} needs {build.release.glibc}",
            f'pip installs the wheel anyway, and the import fails with "version `GLIBC_'
            f"{build.release.glibc}' not found\".",
            "Use Ubuntu 22.04, Debian 12 or later"
            + (f", or {case.install(*_pair(older))}" if older else ""),
        )
    else:
        yield ok(f"glibc {have}; {build} needs {build.release.glibc}")


@check("versions.libstdcxx")
def libstdcxx(case: Case) -> Findings:
    """The copy of libstdc++ that the interpreter really loads, often conda's own, is new enough."""
    build, python, have = case.facts.build, case.facts.python, case.facts.libraries.glibcxx
    system_fix = "sudo apt-get install libstdc++6, on Ubuntu 22.04, Debian 12 or later"
    if not build:
        yield NO_TORCH_XLA
    elif python.libstdcxx_error:
        yield fail(
            f"libstdc++ cannot be loaded: {python.libstdcxx_error}",
            "torch and torch_xla both need it.",
            f"Take a broken copy off LD_LIBRARY_PATH, or {system_fix}",
        )
    elif not build.release.glibcxx:
        yield skip(f"the libstdc++ that {build} needs is not known")
    elif not have or not python.libstdcxx:
        yield skip("cannot tell which libstdc++ the interpreter loads")
    elif have < Version(build.release.glibcxx):
        folder = str(Path(python.libstdcxx).parent)
        if "conda" in folder or folder == f"{python.base_prefix}/lib":
            fix = "conda install -c conda-forge 'libstdcxx-ng>=12'"
        elif folder.startswith(("/usr/lib", "/lib")):
            fix = system_fix
        else:
            fix = f"Take {folder} off LD_LIBRARY_PATH"
        yield fail_if(
            case.on_xla,
            f"{python.libstdcxx} ends at GLIBCXX_{have}, and {build} needs "
            f"GLIBCXX_{build.release.glibcxx}",
            'The import fails with "version `GLIBCXX_...\' not found".',
            fix,
        )
    else:
        yield ok(f"libstdc++ has GLIBCXX_{have}; {build} needs {build.release.glibcxx}")


@check("versions.libpython")
def libpython(case: Case) -> Findings:
    """The loader can find the shared Python library, to which torch_xla's extension is linked."""
    libraries = case.facts.libraries
    if not case.facts.build:
        yield NO_TORCH_XLA
    elif libraries.libpython:
        yield ok(f"the loader finds {libraries.libpython}")
    elif not case.facts.build.release.glibc:
        yield skip(f"whether {case.facts.build} needs {libraries.libpython_name} is not known")
    else:
        if libraries.stray_libpython:
            folder = Path(libraries.stray_libpython).parent
            fix = f"export LD_LIBRARY_PATH={folder}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
        else:
            package = f"libpython{case.facts.python.markers['python_version']}"
            fix = f"sudo apt-get install {package}, or use a Python built with --enable-shared"
        yield fail_if(
            case.on_xla,
            f"{libraries.libpython_name} is not on the loader's path",
            '`import torch_xla` fails with "cannot open shared object file", although torch imports.',
            fix,
        )
