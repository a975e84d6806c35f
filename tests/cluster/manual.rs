//! The manual's commands and the library's examples, run exactly as printed.

use std::path::Path;

use crate::harness::*;

const README: &str = include_str!("../../README.md");
const DOCS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs");

fn extract_code_blocks(page: &str, language: &str) -> String {
    page.split(&format!("```{language}\n")).skip(1).map(|block| block.split("```").next().unwrap()).collect()
}

fn read_page(page_path: &str) -> String {
    std::fs::read_to_string(Path::new(DOCS_DIRECTORY).join(page_path)).unwrap()
}

async fn run_shell(cluster: &Cluster, script: &str) -> String {
    let path = format!("{}:{}", Path::new(HEDDLE_BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
    let output =
        run_with_timeout(cluster.build_command("sh").args(["-ec", script]).env("PATH", path).output()).await.unwrap();
    assert!(output.status.success(), "{script}\n{}{}", decode_text(&output.stdout), decode_text(&output.stderr));
    decode_text(&output.stdout)
}

/// What `heddle local` starts, on a free port.
async fn default_local_cluster() -> Cluster {
    let mut cluster = Cluster::empty();
    std::os::unix::fs::symlink(".local/state/heddle/local", cluster.get_path("rm")).unwrap();
    cluster.add_daemon("local", "local --port 0 --cpus 4");
    wait_until("client.toml", async || cluster.get_path("rm/client.toml").exists()).await;
    cluster
}

#[tokio::test]
async fn the_first_command_runs_a_job() {
    let command = README.lines().find_map(|line| line.strip_prefix("cargo run -- ")).unwrap();
    let printed = run_shell(&Cluster::empty(), &format!("heddle {command}")).await;
    assert_eq!(printed.len(), "hello from 0\n".len() * 4);
    assert_contains(printed, &["hello from 0\n", "hello from 1\n", "hello from 2\n", "hello from 3\n"]);
}

#[tokio::test]
async fn the_tour_works_as_printed() {
    let cluster = default_local_cluster().await;
    let output = run_shell(&cluster, &extract_code_blocks(README, "sh")).await;
    assert_contains(output, &["part 0 of 2", "part 1 of 2", "exited with code 3", "done\ndone\n"]);
    assert!(!cluster.get_path(".config").exists(), "the tour wrote to the reader's settings directory");
}

/// Every page below `docs` that has `sh` blocks, with substrings that their standard output must contain.
const EXPECTED_PAGE_OUTPUTS: [(&str, &[&str]); 11] = [
    (
        "getting-started/first-job.md",
        &["node-1", "hello from 1", "exit code 3", "exited: it exited with code 3", "3\n2\n1\n", "countdown"],
    ),
    (
        "user-guide/running-jobs.md",
        &["part 1 of 2", "hello\n", "5\n4\n3\n2\n1\n", "finished in time", "no AM container"],
    ),
    ("user-guide/submitting-jobs.md", &["hello from 1", "succeeded", "reading sales", "worker 1"]),
    ("user-guide/files-and-outputs.md", &["42\n42\n", "downloaded 2 files (6 B) to results\n1.json\n"]),
    ("user-guide/logs.md", &["1000\n", "gc.log"]),
    ("user-guide/scheduling.md", &["urgent", "member 1 sees 127.0.0.1,127.0.0.1"]),
    ("user-guide/diagnosing-jobs.md", &["has ended as failed", "exited: it exited with code 3", "input.csv"]),
    ("user-guide/stopping.md", &["saving early\nsaving at the end\nexit code 124", "sending invoices"]),
    (
        "user-guide/rest-api.md",
        &[r#""state":"failed""#, r#""exit_code":3"#, "}cannot open input.csv\n", r#""upload:"#, r#""pending""#],
    ),
    ("operations/monitoring.md", &["heddle_leader 1", r#"{"role":"leader"}"#]),
    ("operations/security.md", &["ada", "nobody", "join-token"]),
];

#[tokio::test]
async fn the_manuals_pages_work_as_printed() {
    // The tutorial is first, because it refers to its apps by number.
    let cluster = default_local_cluster().await;
    for (page_path, expected_substrings) in EXPECTED_PAGE_OUTPUTS {
        assert_contains(
            run_shell(&cluster, &extract_code_blocks(&read_page(page_path), "sh")).await,
            expected_substrings,
        );
    }
}

#[test]
fn every_page_with_sh_blocks_is_executed() {
    for section in std::fs::read_dir(DOCS_DIRECTORY).unwrap() {
        for entry in std::fs::read_dir(section.unwrap().path()).unwrap() {
            let path = entry.unwrap().path();
            let has_sh_blocks = std::fs::read_to_string(&path).is_ok_and(|page| page.contains("```sh\n"));
            let is_executed = EXPECTED_PAGE_OUTPUTS.iter().any(|(page_path, _)| path.ends_with(page_path));
            assert_eq!(has_sh_blocks, is_executed, "update EXPECTED_PAGE_OUTPUTS for {}", path.display());
        }
    }
}

#[test]
fn the_manuals_rust_program_matches_the_example() {
    let program = extract_code_blocks(&read_page("user-guide/writing-an-am.md"), "rust");
    assert!(!program.is_empty() && include_str!("../../am-client/examples/framework.rs").ends_with(&program));
}

#[tokio::test]
async fn the_manuals_queue_file_is_valid() {
    let mut cluster = Cluster::empty();
    std::fs::write(cluster.get_path("queues.toml"), extract_code_blocks(&read_page("operations/queues.md"), "toml"))
        .unwrap();
    cluster.add_manager("rm", "--queues queues.toml").await;
    assert_contains(cluster.run_expecting_success(&["queues"]).await, &["train", "notebooks"]);
}

#[tokio::test]
async fn the_manuals_options_file_takes_effect() {
    let mut cluster = Cluster::empty();
    std::fs::write(
        cluster.get_path("local.toml"),
        extract_code_blocks(&read_page("operations/configuration.md"), "toml"),
    )
    .unwrap();
    std::os::unix::fs::symlink("state", cluster.get_path("rm")).unwrap();
    cluster.add_daemon("local", "local --port 0 --config local.toml");
    wait_until("client.toml", async || cluster.get_path("rm/client.toml").exists()).await;
    assert_contains(
        cluster.run_expecting_success(&["nodes", "--json"]).await,
        &[&(32u64 << 30).to_string(), r#""zone": "a""#, "ssd"],
    );
}

#[tokio::test]
async fn the_examples_run() {
    let cluster = default_local_cluster().await;
    // `cargo test --workspace` builds them.
    let example =
        |name| Path::new(env!("CARGO_BIN_EXE_heddle")).with_file_name("examples").join(name).display().to_string();
    let framework = example("framework");
    std::fs::write(cluster.get_path("spec.json"), json!({ "am": { "command": [framework] } }).to_string()).unwrap();
    let cluster_mode = "heddle logs -f $(heddle submit spec.json)";
    for script in [&framework, &format!("HEDDLE_UNMANAGED_AM=true {framework}"), cluster_mode] {
        assert_eq!(run_shell(&cluster, script).await.matches("ended as succeeded").count(), 4);
    }
    assert_eq!(run_shell(&cluster, &example("low_level")).await.matches("ended as succeeded").count(), 3);
}
