//! Durations and sizes on the command line. A number without a unit is rejected, because other tools interpret one as
//! minutes, megabytes or lines.

use std::str::FromStr;

use heddle_protocol::{Bytes, HumanDuration, ParseError};

fn parse_with_unit<T: FromStr<Err = ParseError>>(text: &str, units: [&str; 2]) -> Result<T, String> {
    match text.trim().parse::<f64>() {
        Ok(number) if number > 0.0 && number.is_finite() => {
            let [first_example, second_example] = units.map(|unit| format!("{}{unit}", text.trim()));
            Err(format!("the value has no unit; write a unit, as in {first_example} or {second_example}"))
        }
        _ => text.parse().map_err(|error: ParseError| error.to_string()),
    }
}

pub fn parse_duration(text: &str) -> Result<HumanDuration, String> {
    parse_with_unit(text, ["s", "m"])
}

pub fn parse_size(text: &str) -> Result<Bytes, String> {
    parse_with_unit(text, ["MiB", "B"])
}
