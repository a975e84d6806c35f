//! Detects this machine's resources, host name and address.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    process::Command,
};

use heddle_protocol::{Bytes, Cpus, Name, Resources};

/// Memory reserved for the kernel, the daemons and other programs: the larger of this and total memory / the divisor.
const MIN_RESERVED_MEMORY: Bytes = Bytes::mib(256);
const RESERVED_MEMORY_DIVISOR: u64 = 20;

/// Returns the CPUs that this process may use, and the machine's memory minus the reserved part.
pub fn detect_resources() -> Resources {
    let cpu_count = std::thread::available_parallelism().map_or(1, usize::from);
    let system_info = rustix::system::sysinfo();
    let total_bytes = system_info.totalram as u64 * u64::from(system_info.mem_unit);
    let reserved_bytes = (total_bytes / RESERVED_MEMORY_DIVISOR).max(MIN_RESERVED_MEMORY.0).min(total_bytes / 2);
    Resources::new(Cpus::from_count(cpu_count as u64), Bytes::mib((total_bytes - reserved_bytes) >> 20))
}

/// The GPUs that a node offers, as `CUDA_VISIBLE_DEVICES` names them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct GpuDevices {
    pub names: Vec<String>,
    /// For `CUDA_DEVICE_ORDER`. None if containers get neither variable.
    pub device_order: Option<String>,
}

impl GpuDevices {
    /// Selects `count` GPUs, or all if it is None. If `CUDA_VISIBLE_DEVICES` is set, only its devices are offered.
    pub fn detect_devices(count: Option<u64>) -> Result<Self, String> {
        let visible_devices = std::env::var("CUDA_VISIBLE_DEVICES").ok();
        // CUDA ignores an invalid name and all after it, and -1 is the usual way to hide every device.
        let parse_device_names = |list: &String| -> Vec<_> {
            let is_valid =
                |name: &&str| name.parse::<u32>().is_ok() || name.starts_with("GPU-") || name.starts_with("MIG-");
            list.split(',').map(str::trim).take_while(is_valid).map(String::from).collect()
        };
        let names = match (visible_devices.as_ref().map(parse_device_names), count) {
            (Some(names), Some(count)) if count as usize > names.len() => {
                return Err(format!("--gpus is {count}, but CUDA_VISIBLE_DEVICES names only {}", names.len()));
            }
            (Some(names), Some(count)) => names[..count as usize].into(),
            (Some(names), None) => {
                if count_gpus() == 0 {
                    Vec::new()
                } else {
                    names
                }
            }
            (None, count) => (0..count.unwrap_or_else(count_gpus)).map(|index| index.to_string()).collect(),
        };
        // CUDA's default device order differs from that of nvidia-smi.
        let device_order = std::env::var("CUDA_DEVICE_ORDER").unwrap_or_else(|_| "PCI_BUS_ID".into());
        Ok(Self { device_order: (visible_devices.is_some() || !names.is_empty()).then_some(device_order), names })
    }
}

/// Counts the GPUs that `nvidia-smi` lists. Returns 0 if it is missing or fails.
fn count_gpus() -> u64 {
    let listing = Command::new("nvidia-smi")
        .args(["--query-gpu=index", "--format=csv,noheader"])
        .output()
        .ok()
        .filter(|output| output.status.success());
    listing.map_or(0, |output| {
        String::from_utf8_lossy(&output.stdout).lines().filter(|line| line.trim().parse::<u32>().is_ok()).count() as u64
    })
}

pub fn get_host_name() -> Name {
    (rustix::system::uname().nodename().to_str().ok())
        .and_then(|name| name.parse().ok())
        .unwrap_or_else(|| Name::from_static("node"))
}

/// Returns the source address that this machine would use to connect to `url`. No packet is sent.
pub fn find_source_address(url: &str) -> io::Result<IpAddr> {
    let target = *reqwest::Url::parse(url)
        .map_err(io::Error::other)?
        .socket_addrs(|| None)?
        .first()
        .ok_or(io::ErrorKind::NotFound)?;
    let socket = UdpSocket::bind((
        if target.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() },
        0,
    ))?;
    socket.connect(target)?;
    Ok(socket.local_addr()?.ip())
}
