//! Hadoop's XML configuration files, with the same semantics as Hadoop's own parser.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use roxmltree::{Document, Node, ParsingOptions};

/// Hadoop's limit on substitutions in one value. It also stops files that include each other.
const MAX_DEPTH: usize = 20;

#[derive(Debug, Default)]
pub(crate) struct Configuration {
    /// The values before `${…}` is substituted.
    pub properties: BTreeMap<String, String>,
    /// A later file or element cannot change these.
    final_names: BTreeSet<String>,
    /// The variables for `${env.NAME}`. None selects those of this process.
    pub env: Option<BTreeMap<String, String>>,
}

fn read_xml(path: &Path) -> Result<String, String> {
    let bytes = fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.trim_start().into())
}

/// The file that a reference in `base_path` names. Nothing is fetched from the network.
fn resolve_reference(reference: &str, base_path: &Path) -> Result<PathBuf, String> {
    match url::Url::parse(reference) {
        Ok(url) => url.to_file_path().map_err(|()| {
            format!(
                "{} includes {}, which is not a local file; download it and include the copy",
                base_path.display(),
                heddle_protocol::redact_url(reference)
            )
        }),
        Err(_) => Ok(base_path.with_file_name("").join(reference)),
    }
}

/// Replaces references to entities declared as `<!ENTITY name SYSTEM "file">`, which roxmltree does not load.
fn inline_external_entities(xml: String, path: &Path) -> Result<String, String> {
    let mut inlined_xml = xml.clone();
    for declaration in xml.split("<!ENTITY").skip(1) {
        let mut parts = declaration.split(['"', '\'']);
        let words: Vec<_> = parts.next().unwrap_or_default().split_whitespace().collect();
        if let ([name, "SYSTEM"], Some(reference)) = (&words[..], parts.next())
            && xml.contains(&format!("&{name};"))
        {
            let text = read_xml(&resolve_reference(reference, path)?)?;
            let body = text
                .strip_prefix("<?xml")
                .and_then(|declaration_and_body| declaration_and_body.split_once("?>"))
                .map_or(&*text, |(_, body)| body);
            inlined_xml = inlined_xml.replace(&format!("&{name};"), body);
        }
    }
    Ok(inlined_xml)
}

impl Configuration {
    pub fn load_file(&mut self, path: &Path) -> Result<(), String> {
        self.load_nested_file(path, 0)
    }

    /// Returns whether the file exists.
    pub fn load_file_if_present(&mut self, path: &Path) -> Result<bool, String> {
        if path.exists() { self.load_file(path).map(|()| true) } else { Ok(false) }
    }

    fn load_nested_file(&mut self, path: &Path, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("{} includes itself, or is nested more than {MAX_DEPTH} levels deep", path.display()));
        }
        let xml = inline_external_entities(read_xml(path)?, path)?;
        let document = Document::parse_with_options(&xml, ParsingOptions { allow_dtd: true, ..Default::default() })
            .map_err(|error| format!("{} is not valid XML: {error}", path.display()))?;
        self.load_element(document.root_element(), path, depth)
    }

    /// Hadoop matches elements by their local name, at any depth.
    fn load_element(&mut self, element: Node, path: &Path, depth: usize) -> Result<(), String> {
        let mut parent = element;
        match (element.tag_name().name(), element.attribute("href")) {
            ("property", _) => {
                self.load_property(element);
                return Ok(());
            }
            ("include", Some(reference)) => {
                let included_path = resolve_reference(reference, path)?;
                match element.children().find(|child| child.tag_name().name() == "fallback") {
                    Some(fallback) if !included_path.exists() => parent = fallback,
                    _ => return self.load_nested_file(&included_path, depth + 1),
                }
            }
            _ => {}
        }
        parent.children().filter(Node::is_element).try_for_each(|child| self.load_element(child, path, depth))
    }

    /// A field is a child element or an attribute. An empty element counts as absent.
    fn load_property(&mut self, property: Node) {
        let get_field = |field_name: &str| {
            let elements = property.children().filter(|child| child.tag_name().name() == field_name);
            let mut texts = elements.map(|element| {
                element.descendants().filter(Node::is_text).filter_map(|text| text.text()).collect::<String>()
            });
            texts.rfind(|text| !text.is_empty()).or_else(|| property.attribute(field_name).map(String::from))
        };
        let Some(name) = get_field("name").map(|name| name.trim().to_owned()) else { return };
        if let Some(value) = get_field("value").filter(|_| !self.final_names.contains(&name)) {
            self.properties.insert(name.clone(), value);
        }
        self.final_names.extend((get_field("final").as_deref() == Some("true")).then_some(name));
    }

    /// Substitutes `${property}`, `${env.NAME}`, `${env.NAME-default}` and `${env.NAME:-default}`, innermost first.
    /// As in Hadoop, it stops at the first reference that has no value.
    pub fn get_value(&self, name: &str) -> Option<String> {
        let mut value = self.properties.get(name)?.clone();
        for _ in 0..MAX_DEPTH {
            let innermost_range = value.match_indices("${").find_map(|(start, _)| {
                let end = start + 2 + value[start + 2..].find(['}', '$', ' '])?;
                value[end..].starts_with('}').then_some((start, end))
            });
            let Some((start, end)) = innermost_range else { break };
            let Some(replacement) = self.resolve_variable(&value[start + 2..end]) else { break };
            value.replace_range(start..=end, &replacement);
        }
        Some(value)
    }

    fn resolve_variable(&self, variable: &str) -> Option<String> {
        let get_variable =
            |name: &str| self.env.as_ref().map_or_else(|| env::var(name).ok(), |env| env.get(name).cloned());
        let environment_value = variable.strip_prefix("env.").and_then(|expression| match expression.split_once('-') {
            Some((name, default)) => match name.strip_suffix(':') {
                Some(name) => get_variable(name).filter(|value| !value.is_empty()),
                None => get_variable(name),
            }
            .or(Some(default.into())),
            None => get_variable(expression),
        });
        environment_value.or_else(|| self.properties.get(variable).cloned())
    }

    pub fn to_xml(&self) -> String {
        let properties = maud::html! {
            @for (name, value) in &self.properties {
                "  " property { name { (name) } value { (value) } } "\n"
            }
        };
        format!("<configuration>\n{}</configuration>\n", properties.into_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_files(main_xml: impl AsRef<[u8]>) -> Result<Configuration, String> {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("parts")).unwrap();
        for (name, content) in [
            ("main.xml", main_xml.as_ref()),
            ("parts/outer.xml", br#"<c xmlns:xi="http://www.w3.org/2001/XInclude"><xi:include href="inner.xml"/></c>"#),
            ("parts/inner.xml", br#"<?xml version="1.0"?><property name="key" value="expected"/>"#),
        ] {
            fs::write(directory.path().join(name), content).unwrap();
        }
        let mut configuration = Configuration::default();
        configuration.load_file(&directory.path().join("main.xml")).map(|()| configuration)
    }

    fn wrap_elements(elements: &str) -> String {
        format!(r#"<configuration xmlns:xi="http://www.w3.org/2001/XInclude">{elements}</configuration>"#)
    }

    #[test]
    fn every_syntax_parses_to_the_same_value_as_in_hadoop() {
        let (expected, other_property) =
            (r#"<property name="key" value="expected"/>"#, r#"<property name="key" value="other"/>"#);
        let bodies = [
            "<property><name>\n key\n </name><value>exp<!-- a comment -->ect<![CDATA[ed]]></value></property>".into(),
            format!("{other_property}<configuration><group>{expected}</group></configuration>"),
            format!("{expected}<property><name>key</name><value/></property>"),
            format!("<property><name>key</name><value>expected</value><final>true</final></property>{other_property}"),
            format!(r#"<property name="key" value="expected" final="true"/>{other_property}"#),
            format!(r#"{other_property}<xi:include href="parts/outer.xml"/>"#),
            format!(r#"<include href="parts/inner.xml"><fallback>{other_property}</fallback></include>"#),
            format!(r#"<xi:include href="absent.xml"><xi:fallback>{expected}</xi:fallback></xi:include>"#),
            r#"<property name="key" value="${a${b}}ed"/><property name="b" value="1"/><property name="a1" value="expect"/>"#.into(),
            r#"<property name="key" value="${env.HEDDLE_ABSENT:-exp}${env.HEDDLE_ABSENT-ected}"/>"#.into(),
        ];
        let documents = [
            r#"<!DOCTYPE c [<!ENTITY word "expected">]><c><property name="key" value="&word;"/></c>"#.as_bytes().to_vec(),
            r#"<!DOCTYPE c [<!ENTITY part SYSTEM "parts/inner.xml">]><c>&part;</c>"#.into(),
            [b"<?xml version='1.0' encoding='ISO-8859-1'?><!-- \xe9 -->", wrap_elements(expected).as_bytes()].concat(),
            format!("\u{feff}{}", wrap_elements(expected)).encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ];
        for xml in bodies.iter().map(|body: &String| wrap_elements(body).into_bytes()).chain(documents) {
            let value = load_files(&xml).unwrap().get_value("key");
            assert_eq!(value.as_deref(), Some("expected"), "{}", String::from_utf8_lossy(&xml));
        }
    }

    #[test]
    fn unreadable_include_is_an_error() {
        for (reference, cause) in
            [("absent.xml", "absent.xml"), ("main.xml", "includes itself"), ("http://127.0.0.1/a", "not a local file")]
        {
            let error = load_files(wrap_elements(&format!(r#"<xi:include href="{reference}"/>"#))).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn properties_round_trip_through_xml() {
        let properties = [("key".into(), "a < \"b\" & ${c}".into())].into();
        let original = Configuration { properties, ..Configuration::default() };
        assert_eq!(load_files(original.to_xml()).unwrap().properties, original.properties);
    }
}
