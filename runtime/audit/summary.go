package audit

import (
	"path"
	"regexp"
	"strings"

	"langbox/box"
)

// No test can tell a secret from another word. So a summary shows a word only in a position where a secret cannot be:
// the program, and what a known launcher is told to run.
var (
	launcher = regexp.MustCompile(`^(npx|npm|pnpm|bunx?|node|deno|tsx|uvx?|pipx|python[0-9.]*|java|go|ruby|php|(ba)?sh)$`)
	// An option of a launcher takes no value. A location takes a value, which is not shown.
	option   = regexp.MustCompile(`^(-y|--yes|-q|--quiet|-u|-m|-jar|run|tool|exec|dlx)$`)
	location = regexp.MustCompile(`^--(directory|project|from|with|python|package)$`)
	// A target is a script, module or package, and not a URL.
	target = regexp.MustCompile(`^[\pL\pN_./@][\pL\pN_./@+-]*$`)

	// bootstrap is how LangBot wraps a server that has a virtual environment.
	bootstrap = regexp.MustCompile(`(?s)^sh -lc export VIRTUAL_ENV=.*?(; |\n)exec `)
)

// Summary returns enough of a command to recognise it, such as `npx -y some-server …`.
func Summary(cmd *box.Command) string {
	text := clip(commandText(cmd), maxText)
	words := strings.Fields(clip(text[len(bootstrap.FindString(text)):], 1024))
	if len(words) == 0 || ProgramName(words[0]) == "" {
		return "…"
	}
	shown, rest := []string{ProgramName(words[0])}, words[1:]
	for more := launcher.MatchString(path.Base(words[0])); more && len(rest) > 0; {
		switch word := rest[0]; {
		case option.MatchString(word):
			shown, rest = append(shown, word), rest[1:]
		case location.MatchString(word) && len(rest) > 1:
			shown, rest = append(shown, word, "…"), rest[2:]
		case len(word) <= maxName && target.MatchString(word):
			shown, rest, more = append(shown, word), rest[1:], false
		default:
			more = false
		}
	}
	if len(rest) > 0 || shown[0] != words[0] {
		shown = append(shown, "…")
	}
	return strings.Join(shown, " ")
}
