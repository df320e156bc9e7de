//! `--display-allocation` and `--display-map`. They print those lines of mpirun's that scripts look for.

use std::fmt::Write;

use flux_pmix_core::job::Object;
use flux_pmix_core::machine::Machine;
use flux_pmix_core::notation::IdSet;

use super::invocation::Invocation;
use super::place::Placed;

pub fn text(invocation: &Invocation, placed: &Placed) -> Result<String, std::fmt::Error> {
    let (mut text, rule) = (String::new(), "=".repeat(61));
    if invocation.display.allocation {
        writeln!(text, "\n====================   ALLOCATED NODES   ====================")?;
        for node in placed.candidates.iter().filter(|node| node.slots > 0) {
            writeln!(text, "    {}: slots={}", node.name(), node.slots)?;
        }
        writeln!(text, "{rule}")?;
    }
    if invocation.display.map || invocation.runtime.is_dry_run == Some(true) {
        writeln!(text, "\n========================   JOB MAP   ========================")?;
        for (index, used) in (0..).zip(&placed.placement.nodes) {
            let (node, ranks) =
                (&placed.candidates[used.place], placed.placement.layout.ranks_on(index));
            writeln!(
                text,
                "\nData for node: {}\tNum slots: {}\tNum procs: {}",
                node.name(),
                node.slots,
                ranks.len()
            )?;
            for (rank, binding) in ranks.iter().zip(used.bindings()) {
                let mut ends = placed.programs.iter().scan(0, |end, (ranks, _)| {
                    *end += ranks;
                    Some(*end)
                });
                let app = ends.position(|end| rank < end).unwrap_or(0);
                let (machine, kind) =
                    (&placed.hardware[used.place].machine, placed.programs[app].1.cpu_kind());
                let bound =
                    binding.cpus.as_ref().map_or("N/A".into(), |cpus| logical(machine, kind, cpus));
                writeln!(text, "        App: {app} Process rank: {rank} Bound: {bound}")?;
            }
        }
        writeln!(text, "\n{rule}")?;
    }
    Ok(text)
}

/// Writes a set of CPUs by logical numbers, as in `package[0][core:L0-3]`.
fn logical(machine: &Machine, kind: Object, cpus: &IdSet) -> String {
    let packages = machine.objects.get(&Object::Package).into_iter().flatten().enumerate();
    let name = if kind == Object::Core { "core" } else { "hwt" };
    let parts = packages.filter(|(_, package)| package.overlaps(cpus)).map(|(number, package)| {
        format!("package[{number}][{name}:L{}]", machine.touched(kind, &package.intersection(cpus)))
    });
    parts.collect::<Vec<_>>().join(" ")
}
