//! The `flux-pmix` command.

fn main() -> std::process::ExitCode {
    flux_pmix::cli::main()
}
