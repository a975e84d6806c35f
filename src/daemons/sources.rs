//! A daemon's options come from its flags, then `HEDDLE_*` variables, then the file in `--config`.
//! The last two become flags, so each option is parsed in one place.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use clap::{Arg, ArgAction, Command, ValueHint, error::ContextKind, parser::ValueSource};
use heddle_transport::files::read_toml;
use toml::{Table, Value};

use crate::variables::{DAEMON_NAMES, format_variable_name};

/// One option that was not given as a flag.
struct Setting {
    flag: String,
    arguments: Vec<String>,
    source: String,
}

fn is_repeated(option: &Arg) -> bool {
    matches!(option.get_action(), ArgAction::Append)
}

fn read_variable(option: &Arg, long_name: &str) -> Option<(Value, String)> {
    let name = format_variable_name(long_name);
    let text = std::env::var(&name).ok().filter(|text| !text.is_empty())?;
    Some((
        if is_repeated(option) { text.split(',').map(str::trim).collect::<Vec<_>>().into() } else { text.into() },
        name,
    ))
}

fn build_arguments(option: &Arg, flag: &str, value: Value, base_directory: &Path) -> Result<Vec<String>> {
    let format_value = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let values = match value {
        Value::Array(items) if is_repeated(option) => items.iter().map(format_value).collect(),
        Value::Table(items) if is_repeated(option) => {
            items.iter().map(|(name, value)| format!("{name}={}", format_value(value))).collect()
        }
        Value::Array(_) | Value::Table(_) => bail!("the option takes one value"),
        value if !option.get_action().takes_values() => {
            return match format_value(&value).to_lowercase().as_str() {
                "true" | "1" | "yes" => Ok(vec![flag.into()]),
                "false" | "0" | "no" => Ok(Vec::new()),
                _ => bail!("set it to true or false"),
            };
        }
        // As in a spec, a number in a file is seconds or bytes.
        value @ (Value::Integer(_) | Value::Float(_)) => {
            match option.get_value_names().and_then(<[_]>::first).map(|name| name.as_str()) {
                Some("TIME") => vec![format!("{value}s")],
                Some("SIZE") => vec![format!("{value}B")],
                _ => vec![value.to_string()],
            }
        }
        value if option.get_value_hint() == ValueHint::AnyPath => {
            vec![base_directory.join(format_value(&value)).display().to_string()]
        }
        value => vec![format_value(&value)],
    };
    Ok(values.iter().map(|value| format!("{flag}={value}")).collect())
}

/// Returns `arguments` with a flag appended for each daemon option that a variable or the `--config` file sets.
pub fn merge_option_sources(build_cli: impl Fn() -> Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let may_be_daemon = arguments.iter().take(6).any(|argument| DAEMON_NAMES.iter().any(|daemon| argument == daemon));
    let Some(matches) =
        may_be_daemon.then(|| build_cli().ignore_errors(true).try_get_matches_from(&arguments).ok()).flatten()
    else {
        return Ok(arguments);
    };
    let Some((name, matches)) = matches.subcommand().filter(|(name, _)| DAEMON_NAMES.contains(name)) else {
        return Ok(arguments);
    };
    let path = matches.get_one::<PathBuf>("config");
    let table: Table = path.map(|path| read_toml(path)).transpose()?.unwrap_or_default();
    let mut file_options: Table = table.into_iter().map(|(key, value)| (key.replace('-', "_"), value)).collect();
    let (path, mut settings, mut command) = (path.cloned().unwrap_or_default(), Vec::new(), build_cli());
    command.build();
    let options = command.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
    for option in options.filter(|option| !option.is_global_set() && option.get_id() != "help") {
        let Some(long_name) = option.get_long() else { continue };
        let keys = [long_name.replace('-', "_"), option.get_id().to_string()];
        let file_value = keys
            .into_iter()
            .find_map(|key| Some((file_options.remove(&key)?, format!("`{key}` in {}", path.display()))));
        let value_and_source = (read_variable(option, long_name)
            .map(|value_and_source| (value_and_source, Path::new(""))))
        .or(file_value.map(|value_and_source| (value_and_source, path.parent().unwrap_or(&path))));
        if let Some(((value, source), base_directory)) = value_and_source
            && matches.value_source(option.get_id().as_str()) != Some(ValueSource::CommandLine)
        {
            let flag = format!("--{long_name}");
            settings.push(Setting {
                arguments: build_arguments(option, &flag, value, base_directory).context(source.clone())?,
                flag,
                source,
            });
        }
    }
    if let Some(key) = file_options.keys().next() {
        bail!("{}: `{key}` is not an option; `heddle {name} --help` lists them", path.display());
    }
    arguments.extend(settings.iter().flat_map(|setting| &setting.arguments).map(OsString::from));
    if let Err(error) = build_cli().try_get_matches_from(&arguments)
        && let Some(option) = error.get(ContextKind::InvalidArg).map(ToString::to_string)
        && let Some(setting) = settings.iter().find(|setting| option.split(' ').next() == Some(&setting.flag))
    {
        let message = error.to_string();
        let cause: Vec<_> = message.lines().map(str::trim).take_while(|line| !line.is_empty()).collect();
        bail!("{}: {}", setting.source, cause.join(" ").trim_start_matches("error: "));
    }
    Ok(arguments)
}
