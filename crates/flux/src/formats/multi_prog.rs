//! The programs of a job whose command is `flux multi-prog CONFIG`.

use std::iter;
use std::path::Path;

use flux_pmix_core::job::App;
use flux_pmix_core::notation::IdSet;

/// `None` for any other command, or for a file that `flux multi-prog` will complain of itself.
pub fn apps(whole: &App) -> Option<Vec<App>> {
    let path = Path::new(&whole.cwd).join(config_file(&whole.argv)?);
    // If the file is a pipe, reading it here would leave no lines for `flux multi-prog`.
    if !path.is_file() {
        return None;
    }
    split(whole, &String::from_utf8_lossy(&std::fs::read(path).ok()?))
}

/// The CONFIG of a `flux multi-prog` command, also behind a wrapper such as `env`.
pub fn config_file(argv: &[String]) -> Option<&str> {
    let flux = argv.iter().position(|word| Path::new(word).ends_with("flux"))?;
    let mut words = argv[flux + 1..].iter().map(String::as_str);
    if words.find(|word| !word.starts_with('-'))? != "multi-prog" {
        return None;
    }
    match words.collect::<Vec<_>>()[..] {
        ["--", config] => Some(config),
        [config] | [config, "--"] if !config.starts_with('-') => Some(config),
        // With --dry-run or --help, no program of the file runs.
        _ => None,
    }
}

/// A rank runs the first line that names it, or else the last that starts with `*`.
fn split(whole: &App, config: &str) -> Option<Vec<App>> {
    let (mut apps, mut fallback, mut rest) = (Vec::new(), None, whole.ranks.clone());
    for line in config.split(['\n', '\r']) {
        let words = words(line)?;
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

/// Splits a line as Flux has Python's shlex do it. Unlike in a shell and in the shlex crate, `#`
/// starts a comment even within a word, and a backslash escapes within single quotes too.
fn words(line: &str) -> Option<Vec<String>> {
    let is_punctuation = |c: &char| "();<>|&".contains(*c);
    let (mut words, mut word) = (Vec::new(), None::<String>);
    // A backslash at the end of a line escapes its newline.
    let mut chars = line.chars().chain(['\n']).peekable();
    while let Some(c) = chars.next() {
        match c {
            '#' => break,
            ' ' | '\t' | '\n' => words.extend(word.take()),
            '\\' => word.get_or_insert_default().push(chars.next()?),
            '"' | '\'' => read_quoted(&mut chars, c, word.get_or_insert_default())?,
            _ if is_punctuation(&c) => {
                let run = iter::once(c).chain(iter::from_fn(|| chars.next_if(is_punctuation)));
                words.extend(word.take().into_iter().chain([run.collect()]));
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    words.extend(word);
    Some(words)
}

/// `None` if the quote is not closed.
fn read_quoted(
    chars: &mut impl Iterator<Item = char>,
    quote: char,
    word: &mut String,
) -> Option<()> {
    loop {
        match chars.next()? {
            c if c == quote => return Some(()),
            '\\' => match chars.next()? {
                escaped if escaped == quote || escaped == '\\' => word.push(escaped),
                other => word.extend(['\\', other]),
            },
            c => word.push(c),
        }
    }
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
    fn lines_are_read_as_flux_reads_them() {
        for end in ["\n", "\r\n", "\r"] {
            let config = ["0 a#it's first", r#"[1-2] b 'it\'s' "\n" ''"#, "* c x;;y"].join(end);
            assert_eq!(programs(&config).unwrap(), ["0 a", r"1-2 b|it's|\n|", "3-4 c|x|;;|y"]);
        }
    }

    #[test]
    fn the_command_is_read_as_flux_reads_it() {
        let config = |command: &str| {
            let argv: Vec<_> = command.split(' ').map(str::to_owned).collect();
            config_file(&argv).map(str::to_owned)
        };
        for command in
            ["flux multi-prog f", "/bin/flux -v multi-prog -- f", "env flux multi-prog f"]
        {
            assert_eq!(config(command).as_deref(), Some("f"), "{command}");
        }
        for command in ["flux multi-prog -n 0 f", "flux multi-prog --help", "flux run f"] {
            assert_eq!(config(command), None, "{command}");
        }
    }

    #[test]
    fn a_faulty_file_is_left_to_flux() {
        for config in ["0-3 short", "x y", "* 'open"] {
            assert_eq!(programs(config), None, "{config}");
        }
    }
}
