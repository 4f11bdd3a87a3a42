// Reads the text of a PTX module that has one kernel.
#pragma once
#include <map>
#include <sstream>

#include "../common.h"

inline std::string trimmed(const std::string &text) {
    size_t first = text.find_first_not_of(" \t");
    return first == text.npos ? "" : text.substr(first, text.find_last_not_of(" \t") - first + 1);
}

// The parts between any of the marks, but for empty ones.
inline std::vector<std::string> split(const std::string &text, const char *marks) {
    std::vector<std::string> parts;
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find_first_of(marks, start), text.size());
        if (auto part = trimmed(text.substr(start, end - start)); !part.empty()) parts.push_back(part);
    }
    return parts;
}

struct Type {
    enum Kind : u8 { NONE, UNSIGNED, SIGNED, FLOAT, BFLOAT } kind = NONE;
    u8 bits = 0;
    bool paired = false;

    static Type named(const std::string &word) {
        if (word == "pred") return {UNSIGNED, 32};
        if (word.starts_with("bf16")) return {BFLOAT, 16, word.ends_with("x2")};
        if (word.size() < 2 || !strchr("busf", word[0]) || !isdigit(word[1])) return {};
        return {word[0] == 'f' ? FLOAT : word[0] == 's' ? SIGNED : UNSIGNED, u8(atoi(&word[1])), word.ends_with("x2")};
    }
    bool is_float() const { return kind >= FLOAT; }
    int bytes() const { return bits / 8 << paired; }
};

struct Operand {
    std::string name;  // A number, a symbol, or a register's name made unique.
    i64 offset = 0;    // Added to an address.
    int bits = 0;      // A register's width, which is 1 for a predicate, or 0 for anything else.
};

struct Statement {
    std::string text;
    std::vector<std::string> words;  // The instruction's name, cut at its dots.
    std::vector<Type> types;         // Those among the words.
    std::vector<Operand> operands;   // With lists flattened.
    size_t results = 0;              // How many of the first operands it writes.
    Operand guard;
    bool is_guard_inverted = false, is_jumped_to = false;
    int target = 0;

    const std::string &name() const { return words[0]; }
    bool has(const std::string &word) const { return std::ranges::count(words, word); }
    [[noreturn]] void refuse() const { throw Fault("cannot interpret `" + text + "`"); }
};

inline std::string entry_name(const std::string &ptx) {
    size_t entry = ptx.find(".entry ");
    if (entry == ptx.npos) throw Fault("a module has no kernel");
    return ptx.substr(entry + 7, ptx.find('(', entry) - entry - 7);
}

class Ptx {
  public:
    struct Variable {
        std::string name;
        size_t size;
        std::vector<u8> bytes = {};
    };

    std::string name;
    std::vector<Variable> parameters, tables, locals;
    std::vector<std::string> shared_names;
    std::vector<Statement> statements;
    u32 most_threads = 1024;

    explicit Ptx(const std::string &ptx) : name(entry_name(ptx)) {
        std::string text = without_declarations(ptx);
        size_t open = text.find('(', text.find(".entry ")), close = text.find(')', open), body = text.find('{', close);
        for (auto &parameter : split(text.substr(open + 1, close - open - 1), ","))
            parameters.push_back(variable(parameter));
        for (auto &statement : split(text.substr(body), ";")) read(without_labels(statement));
        add("ret");
        for (auto &[at, label] : jumps) {
            statements[at].target = labels.at(label);
            statements[labels.at(label)].is_jumped_to = true;
        }
    }

  private:
    struct Declaration {
        int bits, number;
    };
    std::map<std::string, Declaration> registers;  // By name, or for `%r<9>` by `%r`.
    std::map<std::string, int> labels;
    std::vector<std::pair<size_t, std::string>> jumps;

    // Of `.param .u64 name` or `.local .align 4 .b8 name[16]`.
    static Variable variable(const std::string &text) {
        auto words = split(text, " \t[]");
        auto is_type = [](const std::string &word) { return Type::named(word.substr(1)).kind != Type::NONE; };
        size_t size = Type::named(std::ranges::find_if(words, is_type)->substr(1)).bytes();
        if (text.find('[') == text.npos) return {words.back(), size};
        return {words[words.size() - 2], size * stoul(words.back())};
    }

    void read_table(const std::string &line) {
        auto sides = split(line, "=");
        if (sides.size() != 2 || line.find(".b8") == line.npos) throw Fault("cannot interpret `" + line + "`");
        tables.push_back(variable(sides[0]));
        for (auto &byte : split(sides[1], "{,};")) tables.back().bytes.push_back(stoul(byte));
    }

    // Takes in what is declared outside the kernel, and returns the rest as one line.
    std::string without_declarations(const std::string &ptx) {
        std::string text, line;
        for (std::istringstream lines(ptx); getline(lines, line);) {
            line = trimmed(line.substr(0, line.find("//")));
            std::string first = line.substr(0, line.find_first_of(" \t"));
            if (first == ".section") break;
            if (first == ".shared" || line.find(".func") != line.npos) throw Fault("cannot interpret `" + line + "`");
            if (line.starts_with(".extern .shared")) {
                shared_names.push_back(split(line, " [];").back());
            } else if (first == ".global" || first == ".const") {
                read_table(line);
            } else if (first == ".maxntid") {
                most_threads = 1;
                for (auto &side : split(line.substr(first.size()), ",")) most_threads *= stoul(side);
            } else if (first != ".loc" && first != ".file") {
                text += line + " ";
            }
        }
        return text;
    }

    std::string without_labels(std::string text) {
        while (true) {
            text.erase(0, text.find_first_not_of("{} \t"));
            size_t end = text.find_first_of(": \t");
            if (end == text.npos || text[end] != ':' || text[end + 1] == ':') return text;
            labels[text.substr(0, end)] = statements.size();
            text.erase(0, end + 1);
        }
    }

    void read(const std::string &text) {
        if (text.starts_with(".reg")) declare(text.substr(4));
        else if (text.starts_with(".local")) locals.push_back(variable(text));
        else if (!text.empty() && !text.starts_with(".pragma")) add(text);
    }

    // Inline assembly declares the same names again and again, each time for new registers.
    void declare(const std::string &text) {
        auto words = split(text, " \t,");
        int bits = words[0] == ".pred" ? 1 : Type::named(words[0].substr(1)).bytes() * 8;
        for (size_t i = 1; i < words.size(); i++)
            registers[words[i].substr(0, words[i].find('<'))] = {bits, int(statements.size())};
    }

    Operand operand(const std::string &word) const {
        auto parts = word[0] == '[' ? split(word, "[]+") : std::vector{word};
        Operand one = {parts[0], parts.size() > 1 ? stoll(parts[1], nullptr, 0) : 0};
        auto found = registers.find(one.name);
        if (found == registers.end())
            found = registers.find(one.name.substr(0, one.name.find_last_not_of("0123456789") + 1));
        if (found == registers.end()) return one;
        return {one.name + "@" + std::to_string(found->second.number), one.offset, found->second.bits};
    }

    void add(std::string text) {
        Statement one;
        std::ranges::replace(text, '\t', ' ');
        one.text = text;
        if (text[0] == '@') {
            size_t end = text.find(' ');
            one.is_guard_inverted = text[1] == '!';
            one.guard = operand(split(text.substr(0, end), "@!")[0]);
            text = trimmed(text.substr(end));
        }
        size_t end = std::min(text.find_first_of(" {"), text.size());
        for (auto &word : split(text.substr(0, end), ".")) {
            one.words.push_back(word == "barrier" ? "bar" : word == "shared::cta" ? "shared" : word);
            if (Type type = Type::named(word); type.kind) one.types.push_back(type);
        }
        std::string rest = trimmed(text.substr(end));
        if (one.name() == "bra") jumps.push_back({statements.size(), rest});
        else for (auto &word : split(rest, ",{}|")) one.operands.push_back(operand(word));
        if (!one.operands.empty() && rest[0] != '[' && one.name() != "bar" && one.name() != "cp")
            one.results = split(rest.substr(0, rest.find(rest[0] == '{' ? '}' : ',')), ",{|").size();
        statements.push_back(one);
        if (one.name() == "ld" || one.name() == "cvt") extend_results(one);
    }

    // These two may put a narrow integer in a 64-bit register, which is spelled out as a second step.
    void extend_results(const Statement &one) {
        if (one.types.empty() || one.types[0].bits == 64) return;
        for (size_t i = 0; i < one.results; i++) {
            if (one.operands[i].bits != 64) continue;
            Statement second = one;
            second.words = {"cvt"};
            second.types = {{one.types[0].kind, 64}, one.types[0]};
            second.operands = {one.operands[i], one.operands[i]};
            second.results = 1;
            statements.push_back(second);
        }
    }
};
