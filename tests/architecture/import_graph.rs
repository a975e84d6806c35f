//! Finds import cycles between sibling modules, at every depth.
//!
//! A module's imports include those of its descendants, and a re-exported name counts for the module that defines it.
//! An item of an ancestor counts for nothing, so a child can add an `impl` block to its parent's type.

use std::collections::{BTreeMap, BTreeSet};

use crate::module_tree::{ModuleTree, Segments};

/// What a name refers to.
#[derive(Clone)]
enum Definition {
    Module(Segments),
    /// With the module that defines it.
    Item(Segments),
}

struct Resolver<'a> {
    tree: &'a ModuleTree,
    /// The lookups in progress. Glob imports can be mutual, and `use name::name` refers to its own name.
    pending_lookups: Vec<(Segments, String)>,
}

impl Resolver<'_> {
    /// None for a name of another crate.
    fn resolve_path(&mut self, scope: &[String], path: &[String], is_prefix: bool) -> Option<Definition> {
        let mut definition = Definition::Module(scope.to_vec());
        for (index, name) in path.iter().enumerate() {
            let Definition::Module(module) = &definition else { break };
            definition = match name.as_str() {
                "crate" => Definition::Module(Vec::new()),
                "self" => continue,
                "super" => Definition::Module(module.split_last()?.1.to_vec()),
                _ => self.resolve_name(module, name, is_prefix || index + 1 < path.len())?,
            };
        }
        Some(definition)
    }

    /// A module and a function can have the same name. `is_prefix` says that more segments follow, so it is the module.
    fn resolve_name(&mut self, scope: &[String], name: &str, is_prefix: bool) -> Option<Definition> {
        let (module, child_path) = (&self.tree[scope], [scope, &[name.into()]].concat());
        let child = self.tree.contains_key(&child_path).then_some(Definition::Module(child_path));
        if is_prefix && child.is_some() {
            return child;
        }
        if module.defined_names.contains(name) {
            return Some(Definition::Item(scope.to_vec()));
        }
        let lookup = (scope.to_vec(), name.to_owned());
        if self.pending_lookups.contains(&lookup) {
            return child;
        }
        self.pending_lookups.push(lookup);
        let definition = match module.imports.iter().find(|(bound_name, _)| bound_name == name) {
            Some((_, path)) => self.resolve_path(scope, path, is_prefix),
            None => child.or_else(|| {
                module.glob_imports.iter().find_map(|path| match self.resolve_path(scope, path, true)? {
                    Definition::Module(source) => self.resolve_name(&source, name, is_prefix),
                    Definition::Item(_) => None,
                })
            }),
        };
        self.pending_lookups.pop();
        definition
    }
}

/// For each pair of siblings of which the first imports the second, the names that it imports.
type ImportGraph = BTreeMap<(Segments, Segments), BTreeSet<String>>;

fn build_import_graph(tree: &ModuleTree) -> ImportGraph {
    let (mut graph, mut resolver) = (ImportGraph::new(), Resolver { tree, pending_lookups: Vec::new() });
    for (scope, module) in tree {
        let imported_paths = module.imports.iter().map(|(_, path)| path).chain(&module.glob_imports);
        for path in imported_paths.chain(&module.used_paths) {
            // A module that re-exports the name is a dependency too, so each prefix counts.
            for length in 1..=path.len() {
                let target = match resolver.resolve_path(scope, &path[..length], length < path.len()) {
                    // A local variable can have the name of a module.
                    Some(Definition::Module(_)) if path.len() == 1 => continue,
                    Some(Definition::Module(target) | Definition::Item(target)) => target,
                    None => break,
                };
                if let Some(depth) = scope.iter().zip(&target).position(|(own, other)| own != other) {
                    let siblings = (scope[..=depth].to_vec(), target[..=depth].to_vec());
                    graph.entry(siblings).or_default().extend(path.last().cloned());
                }
            }
        }
    }
    graph
}

fn is_reachable(graph: &ImportGraph, start: &Segments, goal: &Segments) -> bool {
    let (mut visited, mut stack) = (BTreeSet::new(), vec![start]);
    while let Some(module) = stack.pop() {
        if visited.insert(module) {
            stack.extend(graph.keys().filter(|(source, _)| source == module).map(|(_, target)| target));
        }
    }
    visited.contains(goal)
}

/// Describes each import that is part of a cycle, as `source -> target (names)`.
pub fn find_cyclic_imports(tree: &ModuleTree) -> Vec<String> {
    let graph = build_import_graph(tree);
    (graph.iter().filter(|((source, target), _)| is_reachable(&graph, target, source)))
        .map(|((source, target), names)| {
            let names = Vec::from_iter(names.iter().map(String::as_str)).join(", ");
            format!("{} -> {} ({names})", source.join("::"), target.join("::"))
        })
        .collect()
}
