//! A1111's syntax within a prompt: `(word:1.4)`, `(word)`, `[word]` and `<lora:name:0.8>`.

use std::sync::LazyLock;

use regex::Regex;

/// What round brackets multiply a weight by, and square ones divide it by.
const STEP: f32 = 1.1;
const NUMBER: &str = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)";

static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    let pattern =
        format!(r"(?s)\\(?<escaped>[()\[\]\\])|:\s*(?<weight>{NUMBER})\s*\)|[^\\()\[\]:]+|.");
    Regex::new(&pattern).expect("the pattern is valid")
});
static LORA: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"<(?:lora|lyco):([^:<>]+)(?::([^<>]*))?>").expect("the pattern is valid")
});

enum Piece<'a> {
    Text(&'a str),
    /// A bracket's kind, which is 0 for a round one, and what it multiplies by.
    Open(usize, f32),
    Close(usize),
}

/// A text's parts, each with its weight. A bracket that is never closed holds to the end.
pub fn weighted(text: &str) -> Vec<(String, f32)> {
    let mut pieces = Vec::new();
    let mut open = [Vec::new(), Vec::new()];
    for found in PIECE.captures_iter(text) {
        let whole = found.get(0).map_or("", |whole| whole.as_str());
        let weight = found.name("weight").and_then(|weight| weight.as_str().parse().ok());
        let kind = usize::from(matches!(whole, "[" | "]"));
        let piece = if let Some(escaped) = found.name("escaped") {
            Piece::Text(escaped.as_str())
        } else if matches!(whole, "(" | "[") {
            open[kind].push(pieces.len());
            Piece::Open(kind, [STEP, STEP.recip()][kind])
        } else if let Some(start) =
            open[kind].pop_if(|_| weight.is_some() || matches!(whole, ")" | "]"))
        {
            if let Some(weight) = weight {
                pieces[start] = Piece::Open(kind, weight);
            }
            Piece::Close(kind)
        } else {
            Piece::Text(whole)
        };
        pieces.push(piece);
    }

    let mut parts = Vec::<(String, f32)>::new();
    let mut products = [Vec::new(), Vec::new()];
    let innermost = |products: &Vec<f32>| products.last().copied().unwrap_or(1.0);
    for piece in pieces {
        match piece {
            Piece::Open(kind, factor) => {
                let product = innermost(&products[kind]) * factor;
                products[kind].push(product);
            }
            Piece::Close(kind) => _ = products[kind].pop(),
            Piece::Text(text) => match (products.iter().map(innermost).product(), parts.last_mut())
            {
                (weight, Some((earlier, its_weight))) if weight == *its_weight => *earlier += text,
                (weight, _) => parts.push((text.into(), weight)),
            },
        }
    }
    parts
}

/// The first weight or LoRA that a text spells out.
pub fn first_use(text: &str) -> Option<&str> {
    let weight = PIECE.captures_iter(text).find_map(|found| found.name("weight").and(found.get(0)));
    let weight = weight.and_then(|end| Some(&text[text[..end.start()].rfind('(')?..end.end()]));
    weight.or_else(|| Some(LORA.find(text)?.as_str()))
}

/// A text without its LoRAs, and the name of each with what follows it.
pub fn split_loras(text: &str) -> (String, Vec<(&str, Option<&str>)>) {
    let loras = LORA.captures_iter(text).filter_map(|found| {
        Some((found.get(1)?.as_str().trim(), found.get(2).map(|strength| strength.as_str().trim())))
    });
    (LORA.replace_all(text, "").trim().into(), loras.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_weight_their_words_as_in_a1111() {
        let cases: [(&str, &[(&str, f32)]); 7] = [
            ("at 10:30, a cat)", &[("at 10:30, a cat)", 1.0)]),
            ("a (red: 1.4 ) hat", &[("a ", 1.0), ("red", 1.4), (" hat", 1.0)]),
            ("(a (b:2) [c]", &[("a ", 1.1), ("b", 2.2), (" ", 1.1), ("c", 1.0)]),
            (r"ada \(artist\) \x", &[(r"ada (artist) \x", 1.0)]),
            ("(a)(b)", &[("ab", 1.1)]),
            ("(a:-.5) b:2)", &[("a", -0.5), (" b:2)", 1.0)]),
            ("", &[]),
        ];
        for (text, expected) in cases {
            let parts = weighted(text);
            let rounded =
                parts.iter().map(|(text, weight)| (text.as_str(), (weight * 1e3).round() / 1e3));
            assert_eq!(Vec::from_iter(rounded), expected, "{text}");
        }
    }

    #[test]
    fn loras_are_found_and_taken_out() {
        let text = "<lora:ink style> a (cat) <lora:ada:0.8>";
        assert_eq!(
            split_loras(text),
            ("a (cat)".into(), vec![("ink style", None), ("ada", Some("0.8"))])
        );
        assert_eq!(
            [text, "a (b c:1.4) d"].map(first_use),
            [Some("<lora:ink style>"), Some("(b c:1.4)")]
        );
        assert_eq!(first_use("ada (artist)"), None);
    }
}
