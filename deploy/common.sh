# shellcheck shell=bash
# Set-up that deploy/quickstart, deploy/release and tests/run share. Source it from the repository's root.

# All that building needs on Debian 12 and Ubuntu 24.04, on amd64 and arm64, but for Boost, whose name differs.
readonly BUILD_PACKAGES=(
  ca-certificates ccache cmake g++ ninja-build pkgconf
  libcurl4-openssl-dev libpcre2-dev libspdlog-dev libssl-dev libsystemd-dev
  libutf8proc-dev libxxhash-dev nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev
)

say() { printf '\n== %s\n' "$*" >&2; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]; }

# Debian 12's default Boost is 1.74, and it has 1.81 beside it.
boost_package() {
  if grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release; then echo libboost1.81-dev; else echo libboost-dev; fi
}

# install_packages [EXTRA...]: installs those of the build's packages, and of the extra ones, that are missing.
install_packages() {
  local wanted=("${BUILD_PACKAGES[@]}" "$(boost_package)" "$@") missing=() package
  if ! command -v apt-get >/dev/null; then
    say "There is no apt-get here, so this assumes that you have the equivalents of: ${wanted[*]}"
    return
  fi
  if grep -qsE '^VERSION_CODENAME=(focal|jammy|bullseye)$' /etc/os-release; then
    say "This system's CMake, Boost and PCRE2 are too old; docs/install.md shows how to build in a container"
    say "Going on, in case you have installed newer ones"
  fi
  for package in "${wanted[@]}"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  say "Installing ${missing[*]}"
  as_root apt-get update -qq || say "Some package lists could not be updated; trying with those at hand"
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# One compiler a core, as far as 2 GiB each allow.
count_jobs() {
  local by_memory
  by_memory=$(awk '/^MemAvailable:/ { print int($2 / 2097152) }' /proc/meminfo)
  echo $((by_memory < 1 ? 1 : by_memory < $(nproc) ? by_memory : $(nproc)))
}

# build FOLDER [CMAKE_OPTION...]: the compilers run through $launcher, if it is set, and through ccache.
# $target, if it is set, is all that is built.
build() {
  local folder=$1 launchers=${launcher:-} options=(--no-warn-unused-cli)
  shift
  # NVIDIA's installers leave the toolkit off the PATH.
  command -v nvcc >/dev/null || PATH=$PATH:/usr/local/cuda/bin
  [[ -e $folder/CMakeCache.txt ]] || options+=(-G Ninja)
  if command -v ccache >/dev/null; then launchers+=${launchers:+;}ccache; fi
  options+=("-DCMAKE_CXX_COMPILER_LAUNCHER=$launchers" "-DCMAKE_CUDA_COMPILER_LAUNCHER=$launchers")
  # Most of a compiler's time goes to headers and templates, which files that are read as one share. Only the kernels
  # gain from -O3, and they ask for it.
  options+=(-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=20 -DCMAKE_CXX_FLAGS_RELEASE='-O2 -DNDEBUG')
  say "Building in $folder/"
  # With these two, another clone finds this one's objects.
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1
  export LC_MESSAGES=C # part of ccache's key, and what tests/fail_on_warning sets
  cmake -S . -B "$folder" "${options[@]}" "$@" &&
    cmake --build "$folder" --target "${target:-all}" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(count_jobs)}"
}
