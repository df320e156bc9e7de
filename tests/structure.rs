//! The rules of docs/architecture.md that the compiler does not check.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Expr, ItemFn, Stmt, UseTree};

/// A module's path below the crate's root.
type Module = Vec<String>;

#[derive(Default)]
struct Source {
    /// The paths in its `use` items and elsewhere, as written.
    paths: Vec<Vec<String>>,
    unguarded_callbacks: Vec<String>,
}

impl Source {
    fn add_use(&mut self, mut path: Vec<String>, tree: &UseTree) {
        match tree {
            UseTree::Path(next) => {
                path.push(next.ident.to_string());
                self.add_use(path, &next.tree);
            }
            UseTree::Group(group) => {
                group.items.iter().for_each(|tree| self.add_use(path.clone(), tree))
            }
            UseTree::Name(syn::UseName { ident })
            | UseTree::Rename(syn::UseRename { ident, .. }) => {
                self.paths.push([path, vec![ident.to_string()]].concat())
            }
            UseTree::Glob(_) => self.paths.push(path),
        }
    }
}

impl Visit<'_> for Source {
    /// A module within a file holds tests.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_attribute(&mut self, _: &syn::Attribute) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        visit::visit_path(self, path);
    }

    fn visit_item_fn(&mut self, function: &ItemFn) {
        let is_guarded = match &function.block.stmts[..] {
            [] => true,
            [Stmt::Expr(body, _)] => is_call_of_guard(body),
            _ => false,
        };
        if function.sig.abi.is_some() && !is_guarded {
            self.unguarded_callbacks.push(function.sig.ident.to_string());
        }
        visit::visit_item_fn(self, function);
    }
}

fn is_call_of_guard(body: &Expr) -> bool {
    match body {
        Expr::MethodCall(call) => is_call_of_guard(&call.receiver),
        Expr::Call(call) => matches!(&*call.func,
            Expr::Path(name) if name.path.segments.last().unwrap().ident == "catch_panic"),
        _ => false,
    }
}

fn read(dir: &Path, module: &Module, sources: &mut BTreeMap<Module, Source>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let inner = [&module[..], &[name.to_owned()]].concat();
        if path.is_dir() {
            read(&path, &inner, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") && name != "tests" {
            let mut source = Source::default();
            source.visit_file(&syn::parse_file(&fs::read_to_string(&path).unwrap()).unwrap());
            let is_folders = ["mod", "lib", "main"].contains(&name);
            sources.insert(if is_folders { module.clone() } else { inner }, source);
        }
    }
}

fn sources_in(dir: &str) -> BTreeMap<Module, Source> {
    let mut sources = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(dir), &Vec::new(), &mut sources);
    sources
}

/// The sources of the plugin, and of each other crate.
fn source_dirs() -> Vec<String> {
    let crates = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("crates")).unwrap();
    let dirs = crates.map(|entry| format!("crates/{}/src", entry.unwrap().file_name().display()));
    dirs.chain(["src".to_owned()]).collect()
}

/// Each file, with the other files that it names.
fn imports(dir: &str) -> BTreeSet<(Module, Module)> {
    let sources = sources_in(dir);
    let mut imports = BTreeSet::new();
    for (module, source) in &sources {
        for path in &source.paths {
            let mut target = module.clone();
            for (place, name) in path.iter().enumerate() {
                match name.as_str() {
                    "crate" => target.clear(),
                    "super" => _ = target.pop(),
                    "self" if place > 0 => {}
                    _ => target.push(name.clone()),
                }
            }
            while !sources.contains_key(&target) {
                target.pop();
            }
            if target != *module {
                imports.insert((module.clone(), target));
            }
        }
    }
    imports
}

/// Takes away what imports nothing that is left, until only circles and their users remain.
fn circles(mut imports: BTreeSet<(Module, Module)>) -> BTreeSet<(Module, Module)> {
    loop {
        let importers: BTreeSet<_> = imports.iter().map(|(from, _)| from.clone()).collect();
        if imports.extract_if(.., |(_, to)| !importers.contains(to)).count() == 0 {
            return imports;
        }
    }
}

#[test]
fn no_folder_has_an_import_circle() {
    for dir in &source_dirs() {
        // Within the smallest folder that holds both ends, a subfolder counts as a whole.
        let between_siblings = imports(dir).into_iter().map(|(mut from, mut to)| {
            let shared = from.iter().zip(&to).take_while(|(a, b)| a == b).count();
            from.truncate(shared + 1);
            to.truncate(shared + 1);
            (from, to)
        });
        assert_eq!(circles(between_siblings.collect()), BTreeSet::new(), "in {dir}");
    }
}

#[test]
fn the_binding_to_flux_and_the_protocols_engine_know_nothing_of_what_stands_on_them() {
    let rules = [
        ("crates/flux/src", "api", "formats"),
        ("crates/core/src", "protocol/engine", "placement"),
        ("crates/core/src", "protocol", "machine"),
    ];
    for (dir, layer, forbidden) in rules {
        let imports = imports(dir).into_iter().map(|(from, to)| (from.join("/"), to.join("/")));
        let of_layer: Vec<_> = imports.filter(|(from, _)| from.starts_with(layer)).collect();
        assert!(!of_layer.is_empty(), "{dir} has no {layer}");
        for (from, to) in of_layer {
            assert!(!to.starts_with(forbidden), "{from} imports {to}");
        }
    }
}

#[test]
fn every_callback_from_c_is_inside_the_panic_guard() {
    for dir in &source_dirs() {
        for (module, source) in sources_in(dir) {
            assert_eq!(source.unguarded_callbacks, [""; 0], "in {dir}/{}", module.join("/"));
        }
    }
}
