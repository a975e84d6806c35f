//! Checks which crates may depend on which, and that no crate has an import cycle between modules.

mod import_graph;
mod module_tree;

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command};

use serde::Deserialize;

use self::{import_graph::find_cyclic_imports, module_tree::parse_crate};

/// Every crate may also depend on `protocol`. Development dependencies are not restricted.
const ALLOWED_DEPENDENCIES: [(&str, &[&str]); 8] = [
    ("heddle", &["am-client", "hadoop", "nodemanager", "rm", "transport"]),
    ("hadoop", &["nodemanager", "rm", "transport"]),
    ("rm", &["scheduler", "transport"]),
    ("nodemanager", &["transport"]),
    ("am-client", &["transport"]),
    ("scheduler", &[]),
    ("transport", &[]),
    ("protocol", &[]),
];
const UNRESTRICTED_CRATES: [&str; 2] = ["bench", "simulator"];

#[derive(Deserialize)]
struct Metadata {
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    dependencies: Vec<Dependency>,
    targets: Vec<Target>,
}

#[derive(Deserialize)]
struct Dependency {
    name: String,
    /// None for a normal dependency.
    kind: Option<String>,
}

#[derive(Deserialize)]
struct Target {
    kind: Vec<String>,
    src_path: PathBuf,
}

fn list_workspace_packages() -> Vec<Package> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version", "1", "--no-deps", "--offline"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    assert!(output.status.success(), "cargo metadata failed: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<Metadata>(&output.stdout).unwrap().packages
}

fn strip_crate_prefix(name: &str) -> &str {
    name.strip_prefix("heddle-").unwrap_or(name)
}

#[test]
fn crates_have_only_allowed_dependencies() {
    let packages = list_workspace_packages();
    let workspace_names: BTreeSet<_> = packages.iter().map(|package| &package.name).collect();
    let mut violations = Vec::new();
    for package in &packages {
        let name = strip_crate_prefix(&package.name);
        if UNRESTRICTED_CRATES.contains(&name) {
            continue;
        }
        let Some((_, allowed_names)) = ALLOWED_DEPENDENCIES.iter().find(|(listed_name, _)| *listed_name == name) else {
            violations.push(format!("{name} is not listed in ALLOWED_DEPENDENCIES"));
            continue;
        };
        let forbidden_names = (package.dependencies.iter())
            .filter(|dependency| {
                workspace_names.contains(&dependency.name) && dependency.kind.as_deref() != Some("dev")
            })
            .map(|dependency| strip_crate_prefix(&dependency.name))
            .filter(|dependency_name| *dependency_name != "protocol" && !allowed_names.contains(dependency_name));
        violations.extend(forbidden_names.map(|dependency_name| format!("{name} may not depend on {dependency_name}")));
    }
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}

#[test]
fn no_crate_has_an_import_cycle() {
    let mut violations = Vec::new();
    for package in list_workspace_packages() {
        for target in
            package.targets.iter().filter(|target| target.kind.iter().any(|kind| kind == "lib" || kind == "bin"))
        {
            let imports = find_cyclic_imports(&parse_crate(&target.src_path));
            violations.extend(imports.into_iter().map(|import| format!("{}: {import}", package.name)));
        }
    }
    assert!(
        violations.is_empty(),
        "these imports form cycles; move the shared items to a module that imports neither side:\n{}",
        violations.join("\n")
    );
}

fn find_cycles_in_source(source: &str) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let root_file = directory.path().join("lib.rs");
    fs::write(&root_file, source).unwrap();
    find_cyclic_imports(&parse_crate(&root_file))
}

#[test]
fn cycle_is_found_through_each_kind_of_reference() {
    for reference in [
        "use crate::a::A;",
        "use crate::{Alias as Other};",
        "use super::*; fn f(_: Alias) {}",
        "fn f() { super::a::A::new(); }",
        "fn f() { println!(\"{}\", [crate::a::A]); }",
        "mod nested { use crate::a; }",
    ] {
        let source = format!(
            "pub use a::A as Alias; mod a {{ use crate::b::B; pub struct A; }} mod b {{ pub struct B; {reference} }}"
        );
        assert_eq!(find_cycles_in_source(&source).len(), 2, "{reference}");
    }
    let nested_source =
        "mod p { mod a { use super::b; } mod b { use super::c; } mod c { use super::a; } mod d { use super::a; } }";
    assert_eq!(find_cycles_in_source(nested_source), ["p::a -> p::b (b)", "p::b -> p::c (c)", "p::c -> p::a (a)"]);
}

#[test]
fn parent_items_and_unit_tests_form_no_cycle() {
    let source = "pub struct Parent(a::A);
        mod a { use crate::{Parent, b::B}; pub struct A; impl Parent {} }
        mod b { pub struct B; impl super::Parent {} #[cfg(test)] mod tests { use crate::a::A; } }";
    assert_eq!(find_cycles_in_source(source), [""; 0]);
}
