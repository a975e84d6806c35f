# For the suites' scripts to source: installs what a new machine lacks.

# Debian packages, by name.
require_packages() {
  local missing=() name sudo
  for name in "$@"; do
    dpkg -s "$name" >/dev/null 2>&1 || missing+=("$name")
  done
  if [ ${#missing[@]} -gt 0 ]; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
  fi
}

# The programs of one Debian package, without the service that installing it would start.
unpack_package() {
  local prefix=$PWD/target/tools/$1
  [ -d "$prefix/usr" ] || (mkdir -p "$prefix" && cd "$prefix" && apt-get download -qq "$1" && dpkg --extract ./*.deb .)
  PATH=$PATH:$prefix/usr/bin
}

# One package from conda-forge, whose programs are then on PATH.
require_conda_package() {
  local prefix=$PWD/target/tools/$1
  [ -d "$prefix/bin" ] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$1"
  PATH=$PATH:$prefix/bin
}

# A virtual environment of this name with these packages, whose programs then come first on PATH.
require_python_packages() {
  local prefix=$PWD/target/tools/$1
  shift
  python3 -c 'import ensurepip' 2>/dev/null || require_packages python3-venv
  [ -d "$prefix/bin" ] || python3 -m venv "$prefix"
  "$prefix/bin/pip" install --quiet --disable-pip-version-check "$@"
  PATH=$prefix/bin:$PATH
}

# Java, and the jars of Hadoop's daemons in HADOOP_DAEMON_JARS.
require_hadoop_daemons() {
  command -v javac >/dev/null || require_packages default-jdk-headless
  command -v mvn >/dev/null || require_packages maven
  JAVA_HOME=$(dirname "$(dirname "$(readlink -f "$(command -v javac)")")")
  export JAVA_HOME HADOOP_DAEMON_JARS=$PWD/target/tools/hadoop
  [ -d "$HADOOP_DAEMON_JARS" ] ||
    mvn --quiet --batch-mode --file tests/hadoop/pom.xml dependency:copy-dependencies -DoutputDirectory="$HADOOP_DAEMON_JARS"
}

# Runs a command in a new network namespace that has only loopback. Requires root.
run_in_network_namespace() {
  require_packages iproute2
  # With no address but 127.0.0.1, the C library treats IPv4 as unavailable, and Slurm cannot listen.
  unshare --net sh -c 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"' sh "$@"
}
