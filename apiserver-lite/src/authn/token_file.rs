//! Static bearer tokens: lines of `token,user,uid,"group,group"`.

use std::collections::HashMap;

use ring::digest::{SHA256, digest};

use keelson_resources::User;

use super::Identity;

/// Keyed by digest, so that the time of a lookup says nothing about the tokens.
#[derive(Default)]
pub(crate) struct TokenFile(HashMap<Vec<u8>, User>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {problem}")]
pub(crate) struct ParseError {
    line: usize,
    problem: &'static str,
}

impl TokenFile {
    pub(crate) fn parse(text: &str) -> Result<Self, ParseError> {
        let mut users = HashMap::new();
        for (index, line) in text.lines().map(str::trim).enumerate() {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let fail = |problem| ParseError { line: index + 1, problem };
            let columns = columns(line).ok_or_else(|| fail("a quote is not closed"))?;
            let [token, name, uid, groups @ ..] = columns.as_slice() else {
                return Err(fail("expected token,user,uid and optionally groups"));
            };
            if token.is_empty() || name.is_empty() {
                return Err(fail("the token and the user must not be empty"));
            }
            if groups.len() > 1 {
                return Err(fail("several groups must share one quoted column"));
            }
            let groups = groups.iter().flat_map(|groups| groups.split(',')).map(str::trim);
            let user = User::authenticated(name, groups.filter(|group| !group.is_empty())).with_uid(uid);
            if users.insert(fingerprint(token), user).is_some() {
                return Err(fail("the token is also on an earlier line"));
            }
        }
        Ok(Self(users))
    }

    pub(super) fn user(&self, token: &str) -> Option<&User> {
        self.0.get(&fingerprint(token))
    }
}

fn fingerprint(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().to_vec()
}

fn columns(line: &str) -> Option<Vec<String>> {
    let (mut columns, mut column, mut quoted) = (Vec::new(), String::new(), false);
    let mut characters = line.chars().peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if quoted && characters.next_if_eq(&'"').is_some() => column.push('"'),
            '"' => quoted = !quoted,
            ',' if !quoted => columns.push(std::mem::take(&mut column)),
            other => column.push(other),
        }
    }
    columns.push(column);
    (!quoted).then(|| columns.iter().map(|column| column.trim().to_owned()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_an_editor_saves_it_is_read() {
        let file = TokenFile::parse("# people\r\n\r\nsecret,ann,1,\"dev, ops\"\r\nother, bob ,2\r\n").unwrap();
        assert_eq!(file.user("secret").unwrap().groups, ["dev", "ops", "system:authenticated"]);
        assert_eq!(file.user("other").unwrap().name, "bob");
        assert!(file.user("").is_none());
    }

    #[test]
    fn a_bad_line_is_named_without_showing_its_token() {
        for text in
            ["a,b,c\nsecret,ann", "a,b,c\nsecret,ann,1,\"dev", "secret,b,c\nsecret,d,e", "\n,ann,1", "\nsecret,a,1,x,y"]
        {
            let error = TokenFile::parse(text).err().unwrap().to_string();
            assert!(error.starts_with("line 2: ") && !error.contains("secret"), "{error}");
        }
    }
}
