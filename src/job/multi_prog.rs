//! The programs of a job whose command is `flux multi-prog CONFIG`.

use std::path::Path;

use super::{App, IdSet};

/// `None` for any other command, or for a file that `flux multi-prog` will complain of itself.
pub fn apps(whole: &App) -> Option<Vec<App>> {
    let [flux, command, config] = &whole.argv[..] else { return None };
    (Path::new(flux).ends_with("flux") && command == "multi-prog").then_some(())?;
    split(whole, &std::fs::read_to_string(Path::new(&whole.cwd).join(config)).ok()?)
}

/// A rank runs the first line that names it, or else the last that starts with `*`.
fn split(whole: &App, config: &str) -> Option<Vec<App>> {
    let (mut apps, mut fallback, mut rest) = (Vec::new(), None, whole.ranks.clone());
    for line in config.lines() {
        let words = shlex::split(line)?;
        let [targets, argv @ ..] = &words[..] else { continue };
        let mut ranks = IdSet::default();
        match targets.as_str() {
            _ if argv.is_empty() => continue,
            "*" => fallback = Some(apps.len()),
            _ => ranks = rest.intersection(&targets.parse().ok()?),
        }
        rest.remove_all(&ranks);
        apps.push(App { ranks, argv: argv.to_vec(), ..whole.clone() });
    }
    if !rest.is_empty() {
        apps[fallback?].ranks = rest;
    }
    apps.retain(|app| !app.ranks.is_empty());
    Some(apps)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn programs(config: &str) -> Option<Vec<String>> {
        let apps = split(&App { ranks: IdSet::below(5), ..App::default() }, config)?;
        Some(apps.iter().map(|app| format!("{} {}", app.ranks, app.argv.join("|"))).collect())
    }

    #[test]
    fn lines_that_get_ranks_become_programs_in_order() {
        let config = "# ocean first\n* rest\n1,3 ocean 'a b' # why\n\n3-4 air\n9 unused\n";
        assert_eq!(programs(config).unwrap(), ["0,2 rest", "1,3 ocean|a b", "4 air"]);
    }

    #[test]
    fn a_faulty_file_is_left_to_flux() {
        for config in ["0-3 short", "x y", "* 'open"] {
            assert_eq!(programs(config), None, "{config}");
        }
    }
}
