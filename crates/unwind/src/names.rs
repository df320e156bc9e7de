//! The names by which users know the calls of communication libraries.

use flux_pmix_core::inspection::Frame;

/// The name in MPI's standard of the function with this symbol, in any of MPI's bindings. The symbol table
/// often has the profiling name, `PMPI_`, instead, or a name that the library uses within itself.
pub fn in_mpi(symbol: &str) -> Option<String> {
    let symbol = symbol.split('.').next()?.to_lowercase();
    let prefixes = ["mpi_", "pmpi_", "internal_", "ompi_mpi_"];
    let of_fortran = || symbol.strip_prefix("ompi_").filter(|_| symbol.ends_with("_f"));
    let name = prefixes.iter().find_map(|start| symbol.strip_prefix(start)).or_else(of_fortran)?;
    let name = name.trim_end_matches('_');
    let name =
        ["_f08ts", "_f08", "_f"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name);
    let (first, rest) = name.split_at_checked(1)?;
    Some(format!("MPI_{}{rest}", first.to_uppercase()))
}

/// The same, or the name of a function of OpenSHMEM.
pub fn public(symbol: &str) -> Option<String> {
    let of_shmem = Some(symbol.trim_start_matches('p')).filter(|name| name.starts_with("shmem_"));
    in_mpi(symbol).or(of_shmem.map(str::to_owned))
}

/// The name of a call of PyTorch's. `script` has the Python frames below the user's own, the outermost
/// first, and `native` is the C++ function that they have led to.
pub fn in_torch(script: &[Frame], native: &str) -> String {
    let is_plain =
        |frame: &&Frame| !frame.function.starts_with(['_', '<']) && frame.function != "wrapper";
    let is_of_dist =
        |frame: &Frame| frame.file.as_ref().is_some_and(|it| it.ends_with("/distributed_c10d.py"));
    match script.iter().find(is_plain) {
        Some(frame) if is_of_dist(frame) => format!("dist.{}", frame.function),
        Some(frame) => frame.function.clone(),
        None => {
            let path: Vec<_> = native.split('(').next().unwrap_or(native).split("::").collect();
            path[path.len().saturating_sub(2)..].join(".")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_binding_gives_the_name_of_the_standard() {
        let symbols = "PMPI_Comm_dup MPI_Comm_dup internal_Comm_dup.part.0 mpi_comm_dup_ pmpi_comm_dup__ \
                       MPI_COMM_DUP mpi_comm_dup_f08_ mpi_comm_dup_f08ts_ ompi_comm_dup_f";
        for symbol in symbols.split(' ') {
            assert_eq!(in_mpi(symbol).as_deref(), Some("MPI_Comm_dup"), "{symbol}");
        }
        assert_eq!(
            ["ompi_request_default_wait", "MPIR_Wait", "main", "mpi_"].map(in_mpi),
            [None, None, None, None]
        );
    }
}
