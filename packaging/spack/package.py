"""The recipe for Spack 1.0 and later. `make spack` fills in the tarball's version, address and checksum."""

from spack_repo.builtin.build_systems.autotools import AutotoolsPackage

from spack.package import EnvironmentModifications, conflicts, depends_on, license, variant, version


class FluxPmixRs(AutotoolsPackage):
    """A flux-shell plugin that lets Open MPI 5 and other PMIx programs run under flux run."""

    url = "%url%"

    license("LGPL-3.0-only")

    version("%version%", sha256="%sha256%")

    variant("pmix", default=True, description="Serve jobs that bring no libpmix with Spack's")

    depends_on("c", type="build")
    depends_on("rust@1.91:", type="build")
    depends_on("flux-core@0.77:", type="run")
    # These two are loaded at run time. As link dependencies, they are in the binaries' search path.
    depends_on("elfutils", type=("link", "run"))
    depends_on("pmix@4.2:", type=("link", "run"), when="+pmix")

    conflicts("^flux-pmix", msg="both are Flux's plugin named pmix")
    conflicts("platform=darwin", msg="it runs on Linux only")

    def configure_args(self) -> "list[str]":
        return [f"--with-pmix={self.spec['pmix'].prefix}"] if self.spec.satisfies("+pmix") else []

    def check(self) -> None:
        """`make check` installs packages of its own, which a build in Spack must not."""

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        env.set("CARGO_HOME", f"{self.stage.path}/cargo")

    def setup_run_environment(self, env: EnvironmentModifications) -> None:
        """Flux is in another prefix, and finds the plugins by these."""
        env.prepend_path("FLUX_SHELL_RC_PATH", self.prefix.join("etc/flux/shell/lua.d"))
        env.prepend_path("FLUX_PMI_CLIENT_SEARCHPATH", self.prefix.join("lib/flux/upmi/plugins"))
        env.prepend_path("FLUX_EXEC_PATH_PREPEND", self.prefix.join("libexec/flux/cmd"))
