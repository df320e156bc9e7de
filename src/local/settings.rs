//! `flux run`'s `-o KEY[=VALUE]` options, as far as they mean anything without Flux.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

const KNOWN: [&str; 5] = ["cpu-affinity", "mpi", "pmi", "pmix", "verbose"];

/// Builds the options as Flux does: dots nest, a value is JSON or else text, and no value is 1.
pub fn parse(arguments: &[String]) -> Result<Value> {
    let mut options = json!({});
    for argument in arguments {
        let (key, value) = argument.split_once('=').unwrap_or((argument, "1"));
        let top = key.split('.').next().unwrap_or_default();
        ensure!(
            KNOWN.contains(&top),
            "-o {key} needs Flux; without it there are {}",
            KNOWN.join(", ")
        );
        let mut place = &mut options;
        for part in key.split('.') {
            if !(place.is_object() || place.is_null()) {
                bail!("-o {argument} conflicts with an earlier option");
            }
            place = &mut place[part];
        }
        *place = serde_json::from_str(value).unwrap_or_else(|_| value.into());
    }
    let affinity = &options["cpu-affinity"];
    let policy = affinity.as_str().unwrap_or_default();
    ensure!(
        affinity.is_null()
            || ["on", "off", "per-task"].contains(&policy)
            || policy.starts_with("map:"),
        "cpu-affinity is {affinity}; use on, off, per-task or map:LIST"
    );
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(arguments: &[&str]) -> Result<Value> {
        parse(&arguments.iter().map(|&argument| argument.to_owned()).collect::<Vec<_>>())
    }

    #[test]
    fn builds_options_as_flux_does() {
        let options = parsed(&["verbose", "pmix.a=2m", "pmix.b=true", "mpi=a=b"]).unwrap();
        assert_eq!(
            options,
            json!({ "verbose": 1, "pmix": { "a": "2m", "b": true }, "mpi": "a=b" })
        );
    }

    #[test]
    fn names_the_option_that_it_refuses() {
        for bad in [&["gpu-affinity=off"][..], &["pmix", "pmix.a"], &["cpu-affinity=core"]] {
            let key = bad[0].split('=').next().unwrap();
            assert!(parsed(bad).unwrap_err().to_string().contains(key));
        }
    }
}
