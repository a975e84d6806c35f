//! Three hosts on a bridge, with TLS between them, and partitions.

use std::fs;

use crate::harness::*;

const HOSTS: [&str; 3] = ["rm", "a", "b"];

/// Hosts `rm`, `a` and `b` are 10.SUBNET.0.2 to .4. The test itself is a client at .1.
async fn create_network(subnet: u8) -> Cluster {
    let mut cluster = Cluster::empty();
    assert!(!cluster.run_shell("ip route").await.contains("default"), "run this through tests/hosts/run");
    cluster
        .run_shell(&format!("ip link add br{subnet} up type bridge; ip address add 10.{subnet}.0.1/24 dev br{subnet}"))
        .await;
    for (name, number) in HOSTS.into_iter().zip(2..) {
        let host = format!("{name}{subnet}");
        let script = format!(
            "ip netns add {host}; ip link add {host} master br{subnet} up type veth peer eth0 netns {host}
             ip -n {host} address add 10.{subnet}.0.{number}/24 dev eth0; ip -n {host} link set eth0 up; ip -n {host} link set lo up"
        );
        cluster.run_shell(&script).await;
        // Unlike `ip netns exec`, this leaves the cgroups mounted.
        cluster.wrappers.insert(name.into(), vec!["nsenter".into(), format!("--net=/run/netns/{host}")]);
    }
    cluster
}

async fn start_three_hosts(subnet: u8, options: &str) -> Cluster {
    let mut cluster = create_network(subnet).await;
    cluster.add_manager("rm", &format!("--listen 0.0.0.0 {options}")).await;
    cluster.add_node("a", "").await;
    cluster.add_node("b", "").await;
    cluster
}

#[tokio::test]
async fn a_cluster_of_three_hosts_sets_up_tls_automatically() {
    let cluster = start_three_hosts(1, "").await;
    fs::write(cluster.get_path("data"), "shipped").unwrap();
    for mode in ["--unmanaged-am=true", "--unmanaged-am=false"] {
        let script = "echo $(cat data) $HEDDLE_PEERS";
        let stdout = cluster
            .run_expecting_success(&[
                "run", mode, "--gang", "-n", "2", "--cpus", "3", "--file", "data", "sh", "-c", script,
            ])
            .await;
        assert!(
            stdout.lines().all(|line| line == "shipped 10.1.0.3,10.1.0.4" || line == "shipped 10.1.0.4,10.1.0.3")
                && stdout.lines().count() == 2,
            "{stdout}"
        );
    }
    let urls = cluster
        .create_client()
        .list_nodes()
        .await
        .unwrap()
        .into_iter()
        .map(|node| node.url)
        .chain([cluster.create_rest_client().url]);
    for url in urls {
        assert!(url.starts_with("https://10.1.0."));
        let http_url = url.replace("https", "http");
        let script = format!(
            "curl -sf --cacert rm/ca.pem {url}/healthz; curl -sf {url}/healthz || echo ' unpinned'; curl -sf {http_url}/healthz || echo plain"
        );
        assert_contains(cluster.run_shell(&script).await, &["role", "} unpinned\nplain\n"]);
    }
    let http_url = cluster.create_rest_client().url.replace("https", "http");
    assert_contains(cluster.run_expecting_failure(&["apps", "--url", &http_url]).await, &["on loopback only"]);

    // A client that has pinned another cluster's authority sends nothing to this one.
    let other_cluster = Cluster::start_without_nodes("--listen 10.1.0.1").await;
    assert_contains(
        other_cluster.run_expecting_failure(&["apps", "--url", &cluster.create_rest_client().url]).await,
        &["certificate"],
    );
}

#[tokio::test]
async fn hadoop_rpc_rejects_remote_peers_by_default() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let cluster = start_three_hosts(9, "").await;
    let node = cluster.create_client().list_nodes().await.unwrap().remove(0).url;
    let mut stream = tokio::net::TcpStream::connect(node.trim_start_matches("https://")).await.unwrap();
    // The connection header, and the first step of SASL.
    stream.write_all(b"hrpc\x09\0\xdf\0\0\0\x06\x02\x18\x41\x02\x10\x01").await.unwrap();
    let mut response = Vec::new();
    run_with_timeout(stream.read_to_end(&mut response)).await.unwrap();
    assert_contains(decode_text(&response), &["AccessControlException", "--hadoop-off-loopback"]);
}

#[tokio::test]
async fn operator_provided_certificates_are_served() {
    let mut cluster = create_network(2).await;
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "Operator");
    let authority = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate().unwrap()).unwrap();
    fs::write(cluster.get_path("own-ca.pem"), authority.pem()).unwrap();
    for (name, address) in [("rm", "10.2.0.2"), ("a", "10.2.0.3")] {
        let key = rcgen::KeyPair::generate().unwrap();
        let certificate = rcgen::CertificateParams::new([address.into()]).unwrap().signed_by(&key, &authority).unwrap();
        fs::write(cluster.get_path(&format!("{name}.crt")), certificate.pem()).unwrap();
        fs::write(cluster.get_path(&format!("{name}.key")), key.serialize_pem()).unwrap();
    }
    cluster.add_manager("rm", "--listen 10.2.0.2:8443 --tls-cert rm.crt --tls-key rm.key --tls-ca own-ca.pem").await;
    cluster.add_node("a", "--tls-cert a.crt --tls-key a.key").await;
    cluster.add_node("b", "").await;
    assert_eq!(cluster.run_expecting_success(&["run", "-n", "2", "--spread", "echo", "x"]).await, "x\nx\n");
    let node = cluster.create_client().list_nodes().await.unwrap().remove(0).url;
    assert_contains(
        cluster.run_shell(&format!("curl -sf --cacert own-ca.pem https://10.2.0.2:8443/healthz {node}/healthz")).await,
        &["leader", "node"],
    );
    let mismatched_key_arguments =
        ["resourcemanager", "--dir", "other", "--port", "0", "--tls-cert", "rm.crt", "--tls-key", "a.key"];
    assert_contains(cluster.run_expecting_failure(&mismatched_key_arguments).await, &["does not match"]);
}

fn build_spread_group(cluster: &Cluster) -> ExecutorGroup {
    let mut group = ExecutorGroup {
        restart: Restart::OnFailure,
        max_failures: 1,
        ..cluster.build_script_group(2, &format!("{GATED_SCRIPT}; echo done"))
    };
    group.placement.strategy = Some(heddle_protocol::Strategy::Spread);
    group
}

#[tokio::test]
async fn a_partition_shorter_than_the_node_timeout_loses_no_container() {
    let cluster = start_three_hosts(3, "--node-timeout 10s").await;
    let app = cluster.submit_group(build_spread_group(&cluster)).await;
    cluster.wait_for_executors(app, 2).await;
    cluster.run_shell("ip link set b3 down").await;
    cluster.touch_file("go");
    wait_until("b to detect the partition", async || cluster.read_log("b").contains("heartbeats timed out")).await;
    cluster.run_shell("ip link set b3 up").await;
    assert_eq!(cluster.assert_app_succeeds(app).await.attempt, 1);
    assert_eq!(
        (cluster.list_loss_kinds(app).await, cluster.run_expecting_success(&["logs", &app.to_string()]).await),
        (vec![LossKind::Succeeded; 2], "done\ndone\n".into())
    );
}

#[tokio::test]
async fn a_partition_longer_than_the_node_timeout_moves_the_executors_and_the_am() {
    let cluster = start_three_hosts(4, "--node-timeout 2s").await;
    cluster.run_expecting_success(&["run", "--hosts", "b", "echo", "early"]).await;
    let early_app = cluster.create_client().list_apps(Default::default()).await.unwrap()[0].id;
    wait_until("the copy", async || !cluster.run_shell("ls rm/store/logs").await.is_empty()).await;
    let driver = Driver::submit(&cluster.create_client(), AppSpec::new([build_spread_group(&cluster)])).await.unwrap();
    let app = driver.app_id();
    cluster.wait_for_executors(app, 2).await;
    let partitioned_node = cluster.list_containers(app, Role::Am).await[0].node.clone();
    cluster.run_shell(&format!("ip link set {partitioned_node}4 down")).await;
    cluster.wait_for_node_state(partitioned_node.as_str(), NodeState::Lost).await;
    assert!(cluster.wait_for_executors(app, 2).await.iter().all(|executor| executor.node != partitioned_node));
    cluster.touch_file("go");
    run_with_timeout(driver.wait()).await.unwrap();
    driver.stop().await.unwrap();
    let mut losses = cluster.list_loss_kinds(app).await;
    losses.sort();
    assert_eq!(losses, [LossKind::Succeeded, LossKind::Succeeded, LossKind::NodeLost]);
    assert_eq!(cluster.run_expecting_success(&["logs", &early_app.to_string()]).await, "early\n");
}
