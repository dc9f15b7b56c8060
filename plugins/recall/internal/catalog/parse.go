package catalog

import (
	"cmp"
	"maps"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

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

// Title is that of the front matter, or else the first heading, or else the Name.
func (p Parsed) Title() string {
	return markdown.OneLine(cmp.Or(p.Fields["title"], markdown.FirstHeading(p.Rest).Text, p.Name()), maxTitle)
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

// Labels are the values of the front matter, less the title and all that is bookkeeping.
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
	return strings.Join(labels, "\n")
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

// attachment is the name of a file that Recall does not hold, so a link to it is not checked.
var attachment = regexp.MustCompile(`\.[A-Za-z][A-Za-z0-9]{1,5}$`)

// Targets has the names by which documents can be linked to.
type Targets struct {
	all []*Entry
	// endings has each path's last segments, in small letters and without the extension, as a
	// wiki link names them. Where paths share an ending, the shortest has it.
	endings map[string]string
}

// AllTargets resolves any link. all is every entry, sorted by path.
func AllTargets(all []*Entry) Targets { return targets(all, func(string) bool { return true }) }

// TargetsOf resolves only the given links, and is much faster to build than AllTargets.
func TargetsOf(all []*Entry, links []markdown.Link) Targets {
	names := map[string]bool{}
	for _, link := range links {
		if target := targetOf(link); target != "" {
			names[wikiName(path.Base(target))] = true
		}
	}
	return targets(all, func(documentPath string) bool {
		return len(names) > 0 && names[wikiName(path.Base(documentPath))]
	})
}

func targets(all []*Entry, wanted func(path string) bool) Targets {
	t := Targets{all, map[string]string{}}
	for _, e := range all {
		if e.Deleted() || !wanted(e.Path) {
			continue
		}
		for ending, more := wikiName(e.Path), true; more; _, ending, more = strings.Cut(ending, "/") {
			if other, taken := t.endings[ending]; !taken || len(e.Path) < len(other) {
				t.endings[ending] = e.Path
			}
		}
	}
	return t
}

func wikiName(name string) string {
	if library.IsDocument(name) {
		name = strings.TrimSuffix(name, path.Ext(name))
	}
	return strings.ToLower(strings.TrimPrefix(name, "/"))
}

// targetOf is empty for a link that leads out of Recall.
func targetOf(link markdown.Link) string {
	if link.Wiki {
		return norm.NFC.String(link.Target)
	}
	parsed, err := url.Parse(link.Target)
	if err != nil || parsed.Scheme != "" || parsed.Host != "" || !library.IsDocument(parsed.Path) {
		return ""
	}
	return norm.NFC.String(parsed.Path)
}

// Follow returns the path that a link in the document from leads to. That of a broken
// link is where its document would be. It is empty if the link is to no document.
func (t Targets) Follow(from string, link markdown.Link) (to string, broken bool) {
	target := targetOf(link)
	if target == "" {
		return "", false
	}
	beside := path.Join(path.Dir(from), target)
	if there := Below(t.all, beside); len(there) == 1 && there[0].Path == beside && !there[0].Deleted() {
		return beside, false
	}
	if link.Wiki {
		to = t.endings[wikiName(beside)]
	}
	// Obsidian writes the shortest path that names a file, in both kinds of link.
	to = cmp.Or(to, t.endings[wikiName(target)])
	switch {
	case to != "":
		return to, false
	case library.IsDocument(target):
		return beside, true
	case attachment.MatchString(target):
		return "", false
	}
	return beside + ".md", true
}
