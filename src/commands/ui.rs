//! `heddle ui`.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use anyhow::Result;
use heddle_am_client::{Client, get_default_directory};
use heddle_transport::files;

use crate::print;

pub async fn open_ui(client: &Client, only_print: bool) -> Result<()> {
    let link = client.create_sign_in_link().await?;
    let has_browser = ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| std::env::var_os(name).is_some());
    if has_browser && !only_print {
        // Command lines are world-readable, so the browser gets a private file that redirects to the link.
        let page = get_default_directory("ui").join("sign-in.html");
        files::create_directory(&get_default_directory("ui"))?;
        files::write_private_file(
            &page,
            format!("<!doctype html><meta http-equiv=\"refresh\" content=\"0;url={link}\">"),
        )?;
        let browser = std::env::var_os("BROWSER").unwrap_or("xdg-open".into());
        _ = Command::new(browser).arg(page).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    }
    print::print_progress("this link signs one browser in, within two minutes:");
    Ok(writeln!(std::io::stdout(), "{link}")?)
}
