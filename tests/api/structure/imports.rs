//! Modules import in one direction.

use std::collections::{BTreeMap, BTreeSet};

use super::sources::{Source, child, sources};

/// Each parent with all of its modules, of which each may import only those before it.
const ORDERS: &[(&str, &str)] = &[
    ("crate", "engine load bench fuzz devices render transfer server cli main"),
    (
        "crate::engine",
        "base io scheme kernels tensor math containers checkpoint chat data_set spec ports families model \
         inference options rotation recipe runtimes targets plan encode calibrate report job compare",
    ),
    (
        "crate::server",
        "config error admission secrets listen store queue metrics webhook_hosts node service webhooks \
         publisher upkeep worker api serve",
    ),
    (
        "crate::server::worker",
        "devices progress destination layers batch arriving attempt job early comparison task",
    ),
];

fn violations(sources: &[Source], parent: &str, order: &str) -> BTreeSet<String> {
    let rank = |name| order.split_whitespace().position(|listed| listed == name);
    let own_file = sources.iter().find(|source| source.module == parent);
    let own_paths = &own_file.unwrap_or_else(|| panic!("there is no {parent}")).paths;
    // What the parent's own file imports from one module, the others can reach through it.
    let rank_through_parent = |name| {
        let named = own_paths.iter().filter(|path| path.rsplit("::").next() == Some(name));
        named.filter_map(|path| rank(child(parent, path)?)).max()
    };
    let mut found = BTreeSet::new();
    for Source { module, paths, .. } in sources {
        let Some(name) = child(parent, module) else { continue };
        let Some(own_rank) = rank(name) else {
            found.insert(format!("{parent}::{name} is not in the order"));
            continue;
        };
        for path in paths {
            let imported =
                child(parent, path).and_then(|name| rank(name).or(rank_through_parent(name)));
            // To import the whole parent is to import the later modules too.
            let is_whole = path.trim_end_matches("::*") == parent;
            if is_whole || imported > Some(own_rank) {
                found.insert(format!("{module} imports {path}"));
            }
        }
    }
    found
}

#[test]
fn modules_import_only_those_before_them() {
    let sources = sources();
    let found: Vec<_> =
        ORDERS.iter().flat_map(|(parent, order)| violations(&sources, parent, order)).collect();
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn a_wrong_import_is_found_however_it_is_spelt() {
    let check = |module, text| {
        let parent = Source::parse("crate::top", "pub use high::Shown; const OWN: u8 = 0;");
        violations(&[parent, Source::parse(module, text)], "crate::top", "low high")
    };
    for text in [
        "use crate::top::high::Item;",
        "use super::super::high as other;",
        "use crate::{elsewhere, top::{low::{self, Item}, high::*}};",
        "fn call() { println!(\"{}\", crate::top::high::item::<u8>()) }",
        "macro_rules! call { () => { $crate::top::high::item() } }",
        "mod inner { use super::super::super::high; }",
        "use crate::top::Shown;",
        "use crate::top::*;",
        "use crate::top::{self};",
    ] {
        assert_eq!(check("crate::top::low::file", text).len(), 1, "{text}");
        assert_eq!(check("crate::top::unlisted", text).len(), 1, "{text}");
    }
    for text in [
        "use super::high; use crate::top::{OWN, low::Item,};",
        "pub(in crate::top) const PATH: &str = \"crate::top::high\"; // crate::top::high",
        "mod inner { use super::super::high; }",
        "mod tests { use crate::top::high; }",
    ] {
        assert_eq!(check("crate::top::low::file", text), BTreeSet::new(), "{text}");
    }
    assert_eq!(check("crate::top::high", "use super::low::Item;"), BTreeSet::new());
}

/// For each module, the siblings that it or its children import. A name that their parent's own file
/// imports from a sibling counts as that sibling's.
fn sibling_imports(sources: &[Source]) -> BTreeMap<String, BTreeSet<String>> {
    let by_module = BTreeMap::from_iter(sources.iter().map(|source| (&*source.module, source)));
    let sibling = |parent: &str, path: &str| {
        Some(format!("{parent}::{}", child(parent, path)?))
            .filter(|it| by_module.contains_key(&**it))
    };
    let mut imports = BTreeMap::<_, BTreeSet<_>>::new();
    for Source { module, paths, .. } in sources {
        for path in paths {
            let mut ancestors = module.rmatch_indices("::").map(|(end, _)| &module[..end]);
            let Some(parent) = ancestors.find(|parent| child(parent, path).is_some()) else {
                continue;
            };
            let name = child(parent, path);
            let mut passed_on =
                by_module[parent].paths.iter().filter(|own| own.rsplit("::").next() == name);
            let to =
                sibling(parent, path).or_else(|| passed_on.find_map(|own| sibling(parent, own)));
            if let Some((from, to)) =
                sibling(parent, module).zip(to).filter(|(from, to)| from != to)
            {
                imports.entry(from).or_default().insert(to);
            }
        }
    }
    imports
}

/// The imports that remain once no module is left that imports nothing, or that nothing imports.
fn circles(sources: &[Source]) -> BTreeMap<String, BTreeSet<String>> {
    let mut imports = sibling_imports(sources);
    loop {
        let before = imports.clone();
        imports.retain(|from, imported| {
            imported.retain(|to| before.contains_key(to));
            !imported.is_empty() && before.values().any(|others| others.contains(from))
        });
        if imports == before {
            return imports;
        }
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let found = circles(&sources());
    assert!(found.is_empty(), "{found:#?}");

    let count = |last_text| {
        let files = [
            ("crate::top", "pub use first::Shown; const OWN: u8 = 0;"),
            ("crate::top::first", "use super::second::Item;"),
            ("crate::top::second", "use super::third;"),
            ("crate::top::third", ""),
            ("crate::top::third::inner", last_text),
            ("crate", ""),
        ];
        circles(&files.map(|(module, text)| Source::parse(module, text))).len()
    };
    let texts = ["use crate::top::OWN;", "use crate::top::second;", "use super::super::Shown;"];
    assert_eq!(texts.map(count), [0, 2, 3]);
}
