"""Builds the JVM programs in `compat/java`. Maven resolves each one's libraries, and `javac` compiles it."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
from collections.abc import Iterable
from pathlib import Path

from support.cluster import ROOT

SOURCES = ROOT / "compat/java"
BUILD = ROOT / "target/compat-java"
RESOLVE = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath"
# The older is stricter about the types in a Parquet file.
PAIMON_RELEASES = ("1.1.1", "1.3.1")
CONNECTOR_RELEASES = ("0.9.1", "1.0.0")
# Quick to start and frugal, rather than fast.
JVM_FLAGS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
# Arrow and Flink reach into these packages by reflection.
OPENED = ("java.nio", "java.lang", "java.util", "java.util.concurrent.atomic", "sun.nio.ch")


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _run(*words: object) -> None:
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True, timeout=1800, check=False)
    assert done.returncode == 0, f"{words[0]} failed:\n{done.stdout}{done.stderr}"


def _libraries(module: str, release: str) -> str:
    pom = SOURCES / module / "pom.xml"
    listing = BUILD / f"{module}{release}-{_digest([pom])}.classpath"
    if not listing.exists() or not all(map(os.path.exists, listing.read_text().split(os.pathsep))):
        defines = [f"-Dmdep.outputFile={listing}", f"-Drelease={release}"]
        _run("mvn", "--batch-mode", "--quiet", "--file", pom, RESOLVE, *defines)
    return listing.read_text()


def _classes(module: str, release: str, libraries: str) -> Path:
    """The folder is named after its inputs, so a build never changes the files of a running program."""
    sources = sorted([*(SOURCES / module).glob("*.java"), *(SOURCES / "shared").glob("*.java")])
    classes = BUILD / f"{module}{release}-{_digest([SOURCES / module / 'pom.xml', *sources])}"
    if not classes.exists():
        unfinished = BUILD / "unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        flags = ["--release", "17", "-encoding", "UTF-8", "-proc:none", *(f"-J{flag}" for flag in JVM_FLAGS)]
        _run("javac", *flags, "-cp", libraries, "-d", unfinished, *sources)
        unfinished.rename(classes)
    return classes


def jvm(module: str, heap: str, *properties: str, release: str = "") -> list[str]:
    """A command line up to the main class, after building the module if it is stale. Its POM may use `release`."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        path = _libraries(module, release)
        if any((SOURCES / module).glob("*.java")):
            path = f"{_classes(module, release, path)}{os.pathsep}{path}"
        # With a hosts file of its own, a JVM asks no name server and takes its own name to mean loopback.
        hosts, names = BUILD / "hosts", f"127.0.0.1 localhost {socket.gethostname()}\n"
        if not hosts.exists() or hosts.read_text() != names:
            hosts.write_text(names)
    properties = (
        f"jdk.net.hosts.file={hosts}",
        "java.net.preferIPv4Stack=true",
        "user.timezone=UTC",
        "org.slf4j.simpleLogger.showDateTime=true",
        "org.slf4j.simpleLogger.showShortLogName=true",
        f"org.slf4j.simpleLogger.defaultLogLevel={os.environ.get('COMPAT_JAVA_LOG', 'warn')}",
        *properties,
    )
    opens = [f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED]
    return ["java", *JVM_FLAGS, f"-Xmx{heap}", *opens, *(f"-D{each}" for each in properties), "-cp", path]


def command() -> list[str]:
    """The driver for `fluss-client`."""
    return [*jvm("driver", "1g"), "ClientDriver"]


def flink_command(connector: str = CONNECTOR_RELEASES[-1]) -> list[str]:
    """A JVM that runs Flink SQL, asked in the same way as a driver."""
    *command, path = jvm("flink", "2g", release=connector)
    return [*command, f"{path}{os.pathsep}{SOURCES / 'flink' / connector}", "FlinkDriver"]


def storage_command(paimon: str = PAIMON_RELEASES[-1]) -> list[str]:
    """A JVM with Paimon's reader and Hadoop's S3 client, asked in the same way as a driver."""
    return [*jvm("storage", "1g", release=paimon), "StorageDriver"]
