package catalog

import (
	"cmp"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/nexusd/nexusd/plugins/recall/internal/library"
	"github.com/nexusd/nexusd/plugins/recall/internal/markdown"
)

// Choices has the values of each key of front matter that has a fixed set.
var Choices = map[string][]string{
	"scope": {"profile", "global", "project", "device", "agent", "ops", "inbox"},
	"status": {
		"inbox", "active", "verified", "stale", "archived", "rejected", "conflicted", "unverified", "deprecated",
	},
	"confidence": {"unknown", "low", "medium", "high"},
	"card_type": {
		"preference", "runbook", "bug_pattern", "deploy_note", "project_trap", "architecture", "decision",
		"anti_pattern",
	},
}

// The values that generated front matter has, beside Choices and times.
const (
	DocumentType   = "recall"
	CardType       = "recall-card"
	DocumentSource = "user-confirmed"
	CardSource     = "current conversation"
	NoProject      = "global"
)

const maxTitle = 120

// Parsed is a document, read.
type Parsed struct {
	Path string
	markdown.Document
	Fields markdown.Fields
	// Problems is what is wrong with the front matter's syntax, or nil.
	Problems error
}

// Parse reads a document's text.
func Parse(path, text string) Parsed {
	p := Parsed{Path: path, Document: markdown.Split(text)}
	p.Fields, p.Problems = p.Document.Fields()
	return p
}

// Name is the file's name without its extension.
func (p Parsed) Name() string { return strings.TrimSuffix(path.Base(p.Path), path.Ext(p.Path)) }

// Title is that of the front matter, or else the top heading, or else the Name.
func (p Parsed) Title() string {
	title := p.Fields["title"]
	if title == "" {
		title = markdown.TopHeading(p.Rest).Plain()
	}
	return markdown.OneLine(cmp.Or(title, p.Name()), maxTitle)
}

// Aliases are the other names that the front matter gives the document.
func (p Parsed) Aliases() []string {
	if p.Fields["aliases"]+p.Fields["alias"] == "" {
		return nil
	}
	return append(p.List("aliases"), p.List("alias")...)
}

// Choice returns a field that has a valid value, in small letters, or "".
func (p Parsed) Choice(key string) string { return Choice(key, p.Fields[key]) }

// Choice returns value in small letters if it is one of the key's Choices, or else "".
func Choice(key, value string) string {
	if value := strings.ToLower(value); slices.Contains(Choices[key], value) {
		return value
	}
	return ""
}

// IsCard reports whether a path is that of an experience card.
func IsCard(path string) bool { return library.Within(path, library.Cards) }

// Status is that of the front matter, or else of a card's folder, or else active.
func (p Parsed) Status() string {
	status := p.Choice("status")
	folders := strings.Split(strings.TrimPrefix(p.Path, library.Cards), "/")
	if IsCard(p.Path) && len(folders) > 3 && slices.Contains(Choices["status"], folders[2]) {
		status = cmp.Or(status, folders[2])
	}
	return cmp.Or(status, "active")
}

// Folders is the part of the path that someone chose, without the file's name.
func (p Parsed) Folders() string {
	folders := path.Dir(p.Path) + "/"
	if IsCard(p.Path) {
		project, _, _ := strings.Cut(strings.TrimPrefix(folders, library.Cards+"/"), "/")
		return strings.TrimPrefix(project+"/", NoProject+"/")
	}
	for _, known := range []string{library.Inbox, library.Docs, library.Root} {
		if rest, ok := strings.CutPrefix(folders, known+"/"); ok {
			return rest
		}
	}
	return ""
}

// Labels are the values of the front matter, less the title and all that is bookkeeping, and the text's #tags.
func (p Parsed) Labels() string {
	var labels []string
	for _, key := range slices.Sorted(maps.Keys(p.Fields)) {
		value := p.Fields[key]
		generated := slices.Contains([]string{DocumentType, CardType, DocumentSource, CardSource, NoProject}, value) &&
			slices.Contains([]string{"type", "source", "project"}, key)
		if !generated && key != "title" && p.Choice(key) == "" && !strings.HasSuffix(key, "_at") {
			labels = append(labels, value)
		}
	}
	return strings.Join(append(labels, p.Tags()...), "\n")
}

// head is what search weighs above the body.
func (p Parsed) head() string {
	title := p.Title()
	name := p.Name()
	if strings.EqualFold(strings.NewReplacer("-", " ", "_", " ").Replace(name), title) || name == title {
		name = ""
	}
	return strings.Join([]string{title, name, p.Folders(), p.Labels()}, "\n")
}

// IsCurrent reports whether a status is one that models should act on.
func IsCurrent(status string) bool { return status == "active" || status == "verified" }

// IsRetired reports whether a status says that an entry no longer holds.
func IsRetired(status string) bool {
	return status == "deprecated" || status == "archived" || status == "rejected" || status == "stale"
}
