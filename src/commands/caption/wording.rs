//! What the model is asked, and how its answer becomes a caption.

/// A LoRA learns what its captions leave unsaid, so each of these asks for all but the thing to learn.
const READY: [(&str, &str); 3] = [
    (
        "person",
        "In one sentence, what is the person doing, what are they wearing, and where are they?",
    ),
    (
        "style",
        "In one sentence, what is shown in this scene and what is happening? Do not mention colors or the art style.",
    ),
    (
        "object",
        "Describe in one sentence where the subject is placed and what the background is. Do not describe its color or shape.",
    ),
];
const DEFAULT: &str = "Describe this image in one sentence.";

/// The question that `prompt` is, or names.
pub fn question(prompt: Option<&str>) -> &str {
    let Some(prompt) = prompt else { return DEFAULT };
    let ready = READY.iter().find(|(name, _)| prompt.trim().eq_ignore_ascii_case(name));
    ready.map_or(prompt, |(_, question)| question)
}

/// An answer that is not finished loses its last, broken sentence, unless that is all of it.
pub fn sentences(answer: &str, is_finished: bool) -> String {
    let answer = one_line(answer) + " ";
    let ends =
        [". ", "! ", "? ", ".\" "].iter().filter_map(|end| Some(answer.rfind(end)? + end.len()));
    answer[..ends.max().filter(|_| !is_finished).unwrap_or(answer.len())].trim_end().into()
}

/// Most trainers read only a caption's first line.
pub fn one_line(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_that_was_cut_loses_its_broken_sentence() {
        let cases = [
            (" A cat.\n\nIt is 1.5 years", false, "A cat."),
            (" A cat.\n\nIt is 1.5 years", true, "A cat. It is 1.5 years"),
            ("It says \"hi.\" Then", false, "It says \"hi.\""),
            ("A cat. It sits.", false, "A cat. It sits."),
            ("A cat on a", false, "A cat on a"),
            ("\n", true, ""),
        ];
        for (answer, is_finished, expected) in cases {
            assert_eq!(sentences(answer, is_finished), expected);
        }
    }

    #[test]
    fn a_ready_prompt_is_named_by_its_word_alone() {
        assert_eq!(question(Some("Style ")), READY[1].1);
        assert_eq!(question(Some("Name the style")), "Name the style");
    }
}
