//! Replays what Open MPI's mpirun did with the command lines of t/placements/generate.

use flux_pmix_core::job::Variables;
use flux_pmix_flux::formats::resource_set::NodeResources;

use super::super::parse::{Parsed, parse};
use super::*;

/// A node of t/bignode: core N has CPUs N and N + 32.
fn big_node() -> Hardware {
    let objects = Object::ALL.into_iter().zip([16, 8, 4, 1, 1, 1, 1]).map(|(kind, cores)| {
        let spans = (0..32)
            .step_by(cores as usize)
            .map(|first| [first, first + 32].map(|cpu| IdSet::span(cpu, cores)));
        (
            kind,
            if kind == Object::HwThread {
                spans.flatten().collect()
            } else {
                spans.map(|it| union(&it)).collect()
            },
        )
    });
    Hardware::whole(Machine { objects: objects.collect(), format: None })
}

/// Each rank's `NODE:CPUS`. `busy` has an entry for each node: the cores that other launches hold.
fn placed(flags: &str, busy: &[&str]) -> Result<String> {
    let words = format!("{} app", flags.replace(" : ", " app : "));
    let Parsed::Run(invocation) = parse(shlex::split(&words).unwrap(), &Variables::new())? else {
        bail!("no run")
    };
    let node = |(broker, busy): (u32, &&str)| PoolNode {
        broker,
        resources: NodeResources {
            host: format!("node{broker}"),
            cores: IdSet::below(32),
            gpus: IdSet::default(),
        },
        busy_cores: busy.parse().unwrap(),
        aliases: if broker == 0 { vec!["localhost".into()] } else { Vec::new() },
    };
    let (pool, hardware) = (Pool { nodes: (0..).zip(busy).map(node).collect() }, big_node());
    let placed = place(&invocation, &pool, |places| Ok(vec![hardware.clone(); places.len()]))?;
    let Placement { nodes, layout, .. } = &placed.placement;
    let of_rank = |rank| {
        let index = layout.node_of(rank).unwrap();
        let (node, local) =
            (&nodes[index as usize], layout.ranks_on(index).position(rank).unwrap());
        let cpus = placed.cpus_on(node).get(local as usize).cloned();
        format!("{}:{}", node.place, cpus.unwrap_or(placed.all_cpus_on(node)))
    };
    Ok((0..layout.size()).map(of_rank).collect::<Vec<_>>().join(" "))
}

/// Whether this is one of the faults of mpirun's that docs/mpirun.md lists, and we do not share.
fn is_listed_difference(flags: &str, of_mpirun: &str, ours: &str) -> bool {
    let ranks = |placement: &str, start| {
        placement.split(' ').filter(|rank| rank.starts_with(start)).count()
    };
    let overfills_first_node = flags.to_lowercase().contains("oversubscribe")
        && ranks(of_mpirun, "0:") > ranks(ours, "0:")
        && ranks(ours, "0:") >= 32;
    let refuses_own_binding =
        !flags.contains("--bind-to") && ours.split(' ').all(|rank| rank.ends_with(":0-63"));
    let refuses_hwthreads = flags.contains("--bind-to hwthread");
    let refuses_overload = flags.contains("overload-allowed");
    let outgrows_list =
        flags.contains("pe-list") && flags.contains("OVERSUBSCRIBE") && ours == "refused";
    // mpirun fills the last object of a `ppr`, and then has too many ranks.
    let overshoots = flags.contains("-np")
        && (flags.contains("ppr:") || flags.contains("-npersocket"))
        && ours != "refused"
        && (of_mpirun == "refused" || ranks(of_mpirun, "") > ranks(ours, ""));
    outgrows_list
        || overfills_first_node
        || overshoots
        || of_mpirun == "refused" && (refuses_own_binding || refuses_hwthreads || refuses_overload)
}

fn replay(table: &str, nodes: usize) {
    let (mut lines, mut listed, mut wrong) = (0, 0, Vec::new());
    for (flags, of_mpirun) in table.lines().filter_map(|line| line.split_once('\t')) {
        let ours = placed(flags, &vec![""; nodes]);
        match ours.as_deref().unwrap_or("refused") {
            same if same == of_mpirun => lines += 1,
            other if is_listed_difference(flags, of_mpirun, other) => listed += 1,
            _ => wrong.push(format!(
                "{flags}\n  mpirun {of_mpirun:.150}\n  ours   {:.150}",
                format!("{:?}", ours.map_err(|it| it.to_string()))
            )),
        }
    }
    println!("{lines} lines agree, and {listed} differ as listed");
    assert!(wrong.is_empty(), "{} lines differ:\n{}", wrong.len(), wrong.join("\n"));
    assert!(lines > 300 && listed < lines / 20);
}

#[test]
fn generated_lines_give_mpiruns_placement_on_one_node() {
    replay(include_str!("../../../../../t/placements/one-node.tsv"), 1);
}

#[test]
fn generated_lines_give_mpiruns_placement_on_two_nodes() {
    replay(include_str!("../../../../../t/placements/two-nodes.tsv"), 2);
}

#[test]
fn a_launch_beside_others_takes_free_cores_first() {
    assert_eq!(placed("-n 2", &["0-1", ""]).unwrap(), "0:2,34 0:3,35");
    assert_eq!(
        placed("-n 2 --map-by package --bind-to core", &["0,16"]).unwrap(),
        "0:1,33 0:17,49"
    );
    assert_eq!(
        placed("-n 2 --map-by slot:PE=2", &["0-28", "0"]).unwrap(),
        "0:29-30,61-62 1:1-2,33-34"
    );
    assert_eq!(placed("-n 3", &["0-31", "0-29"]).unwrap(), "1:0,32 1:30,62 1:31,63");
    assert_eq!(placed("-n 1 --bind-to none", &["0-31", "0"]).unwrap(), "1:0-63");
}

#[test]
fn oversubscribing_fills_every_node_first() {
    let ranks = placed("-n 66 --oversubscribe", &["", ""]).unwrap();
    assert_eq!(ranks.matches("1:0-63").count(), 33);
}
