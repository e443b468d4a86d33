# shellcheck shell=bash
# Shared by the other scripts: source it. It moves to the repository's root, and offers functions that
# install what is missing. Everything but Debian packages goes under $DEV_HOME.

set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
DEV_HOME=${XDG_CACHE_HOME:-$HOME/.cache}/warmfs-dev

# Every store that these scripts use is on loopback, so no AWS client should look for a role.
export AWS_EC2_METADATA_DISABLED=true

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

# as_root COMMAND...
as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        die "this needs root, and there is no sudo: $*"
    fi
}

# need_debian PROGRAM[=PACKAGE]...: installs the package of each program that is not on PATH.
need_debian() {
    local wanted packages=()
    for wanted; do
        have "${wanted%%=*}" || packages+=("${wanted#*=}")
    done
    ((${#packages[@]})) || return 0
    have apt-get || die "install the equivalent of these Debian packages: ${packages[*]}"
    say "Installing ${packages[*]}"
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y "${packages[@]}" >&2
}

# Checks or installs what it takes to build warmfs and mount with it.
need_toolchain() {
    have cargo || die "cargo is not on PATH; https://rustup.rs installs Rust"
    need_debian cc=build-essential fusermount3=fuse3
    [[ -c /dev/fuse ]] || die "there is no /dev/fuse: run 'modprobe fuse', or give the container that device"
}

# first_build DIRECTORY TEXT: says TEXT unless warmfs has been built in that directory of the target directory.
first_build() {
    [[ -x ${CARGO_TARGET_DIR:-target}/$1/warmfs ]] || say "$2"
}

# cargo_as_root SUBCOMMAND ARGS...: builds as this user, and runs the tests or benchmarks as root.
# Passthrough, tmpfs drives, mounts as another user and dropping the kernel's caches all need root.
cargo_as_root() {
    local runner=()
    if ((EUID != 0)); then
        have sudo || die "this needs root, and there is no sudo"
        runner=(--config "target.'cfg(unix)'.runner = ['sudo', '--preserve-env', 'env', 'PATH=$PATH']")
    fi
    cargo "${runner[@]}" "$1" --locked "${@:2}"
}

# Prints the path of a conda tool, after downloading micromamba if there is none.
conda_tool() {
    local tool platform
    for tool in micromamba mamba conda "$DEV_HOME/micromamba"; do
        command -v "$tool" && return
    done
    case $(uname -m) in
    x86_64) platform=linux-64 ;;
    aarch64) platform=linux-aarch64 ;;
    *) die "no micromamba is known for $(uname -m); put a conda tool on PATH" ;;
    esac
    need_debian curl update-ca-certificates=ca-certificates
    say "Downloading micromamba"
    curl -fsSL --create-dirs -o "$tool.part" \
        "https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-$platform" ||
        die "cannot download micromamba; put a conda tool on PATH"
    chmod +x "$tool.part" && mv "$tool.part" "$tool" && echo "$tool"
}

# conda_install ENVIRONMENT SPEC...: installs conda-forge packages into $DEV_HOME/ENVIRONMENT.
conda_install() {
    local prefix=$DEV_HOME/$1 tool verb=create
    shift
    tool=$(conda_tool) || exit
    [[ -d $prefix/conda-meta ]] && verb=install
    say "Installing $* into $prefix"
    "$tool" "$verb" --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2
}

# need_conda ENVIRONMENT PROGRAM[=SPEC]...: puts each program on PATH, from conda-forge if it is missing.
need_conda() {
    local environment=$1 wanted specs=()
    shift
    export PATH=$PATH:$DEV_HOME/$environment/bin
    for wanted; do
        have "${wanted%%=*}" || specs+=("${wanted#*=}")
    done
    ((${#specs[@]} == 0)) || conda_install "$environment" "${specs[@]}"
}

# Puts the servers that tests start on PATH.
need_servers() {
    need_conda servers minio=minio-server valkey-server valkey-cli=valkey-server openssl
}

# Puts Azure's storage emulator on PATH, ahead of any older Node.js.
need_azurite() {
    local prefix=$DEV_HOME/azurite
    export PATH=$prefix/bin:$PATH
    [[ -x $prefix/bin/node ]] || conda_install azurite nodejs=22
    [[ -x $prefix/bin/azurite-blob ]] && return
    say "Installing Azurite"
    npm install --global --prefix "$prefix" --silent --no-audit --no-fund --ignore-scripts azurite@3 >&2
}

# Sets PYTHON to an interpreter that has the CPU build of PyTorch, the other frameworks and the linters.
need_python() {
    PYTHON=$DEV_HOME/python/bin/python
    [[ -x $PYTHON ]] || conda_install python python=3.12 pip pytorch-cpu 'torchvision=*=cpu*'
    # Each is MODULE[=PACKAGE]. Without an extra, jax is the CPU build.
    local wanted=(accelerate av boto3 datasets deltalake h5py jax lance=pylance lightning lmdb mypy orbax=orbax-checkpoint
        pyarrow pytest ruff safetensors tensorboard transformers webdataset zarr)
    local packages=("${wanted[@]#*=}")
    "$PYTHON" -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))' \
        "${wanted[@]%%=*}" && return
    say "Installing ${packages[*]}"
    "$PYTHON" -m pip install --quiet --no-compile "${packages[@]}" >&2
}

# Exports WARMFS, the binary to test: the one that the caller named, or else a debug build.
need_warmfs() {
    if [[ -z ${WARMFS-} ]]; then
        need_toolchain
        cargo build --locked --bin warmfs
        WARMFS=${CARGO_TARGET_DIR:-target}/debug/warmfs
    fi
    [[ -x $WARMFS ]] || die "WARMFS is not a program: $WARMFS"
    WARMFS=$(realpath "$WARMFS")
    export WARMFS
}

# need_crate NAME VERSION
need_crate() {
    export PATH=$PATH:$DEV_HOME/conformance/bin
    have "$1" || cargo install --root "$DEV_HOME/conformance" "$1@$2"
}
