//! Bars on a logarithmic axis, as SVG.

use std::fmt::Write;

use crate::report::format_number;

const ROW_HEIGHT_PIXELS: usize = 24;
const LABEL_WIDTH_PIXELS: f64 = 270.0;
const MAX_BAR_WIDTH_PIXELS: f64 = 420.0;

pub struct Panel {
    pub title: &'static str,
    pub bars: Vec<(String, f64)>,
}

pub fn render_svg(panels: &[Panel]) -> String {
    let (mut body, mut y) = (String::new(), 4);
    for Panel { title, bars } in panels {
        y += ROW_HEIGHT_PIXELS;
        _ = writeln!(body, r#"<text x="12" y="{y}" font-weight="bold">{title}</text>"#);
        let (min_value, max_value) = bars
            .iter()
            .fold((f64::MAX, 0.0), |(min_value, max_value), (_, value)| (value.min(min_value), value.max(max_value)));
        for (name, value) in bars {
            y += ROW_HEIGHT_PIXELS;
            let width = MAX_BAR_WIDTH_PIXELS * (value / min_value * 2.0).ln() / (max_value / min_value * 2.0).ln();
            let colour = if name.starts_with("Heddle") { "#4353d9" } else { "#a9afbe" };
            _ = writeln!(
                body,
                r#"<text x="{}" y="{y}" text-anchor="end">{name}</text><rect x="{LABEL_WIDTH_PIXELS}" y="{}" width="{width:.0}" height="16" rx="3" fill="{colour}"/><text x="{:.0}" y="{y}">{}</text>"#,
                LABEL_WIDTH_PIXELS - 8.0,
                y - 13,
                LABEL_WIDTH_PIXELS + width + 6.0,
                format_number(*value)
            );
        }
        y += ROW_HEIGHT_PIXELS / 2;
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 760 {y}\" width=\"760\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" rx=\"8\" fill=\"#fff\"/>\n{body}</svg>\n"
    )
}
