//! Writes the table of `docs/operators.md` from the registry, and checks that the file is current.

use crate::ir::Domain;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/operators.md");
const MARKER: &str = "<!-- Generated from here on: UPDATE_DOCS=1 cargo test -->\n";

fn table(title: &str, domain: &Domain) -> String {
    let mut rows: Vec<_> = super::all().filter(|op| op.domain == domain).collect();
    rows.sort_by_key(|op| (op.name, *op.versions.start()));
    let mut table = format!("\n## {title}\n\n| Op | Versions | Limits and notes |\n|---|---|---|\n");
    for op in rows {
        let (first, last) = (op.versions.start(), op.versions.end());
        let versions = if first == last { first.to_string() } else { format!("{first} to {last}") };
        table += &format!("| {} | {versions} | {} |\n", op.name, op.limits);
    }
    table
}

#[test]
fn the_operator_page_matches_the_registry() {
    let page = std::fs::read_to_string(PATH).unwrap();
    let (introduction, _) = page.split_once(MARKER).unwrap();
    let wanted = [
        introduction,
        MARKER,
        &table("Standard domain", &Domain::Onnx),
        &table("com.microsoft", &Domain::Microsoft),
        &table("ort_mlx", &Domain::Own),
    ]
    .concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PATH, &wanted).unwrap();
    } else {
        assert!(page == wanted, "docs/operators.md is out of date: run UPDATE_DOCS=1 cargo test");
    }
}
