package evolution

import (
	"embed"
	"html/template"
	"strings"
	"time"

	"github.com/nexusd/nexusd/plugins/evolution/internal/stage3"
	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/page"
)

const recordsPage, stage3Page = "/evolution/records", "/evolution/stage3"

//go:embed pages
var pageFiles embed.FS

var templates = page.Parse(pageFiles, "pages/*.html",
	template.FuncMap{"clip": clip, "words": words, "moment": moment, "tone": tone})

func addPages(p *sdk.Plugin, job *stage3.Job) {
	s := stage3Pages{job}
	routes := page.Routes(map[string]page.Handler{
		"GET " + recordsPage:            showRecords,
		"GET " + recordsPage + "/{id}":  showRecord,
		"POST " + recordsPage + "/{id}": submitRemoval,
		"GET " + stage3Page:             page.View(s.show).Show,
		"POST " + stage3Page:            page.View(s.show).Submit(s.submit),
	})
	p.AddPage(sdk.Page{Path: recordsPage, Title: "Evolution records", SectionOf: "Recall"}, routes)
	p.AddPage(sdk.Page{Path: stage3Page, Title: "Stage 3", SectionOf: "Settings: AI & Vector"}, routes)
}

// clip is for lists, since a node may put 512 KiB into any one field.
func clip(most int, text string) string {
	for at := range text {
		most--
		if most < 0 {
			return text[:at] + "…"
		}
	}
	return text
}

func words(name string) string { return strings.ReplaceAll(name, "_", " ") }

// moment is zero if a node has sent something other than a time.
func moment(text string) time.Time {
	parsed, _ := time.Parse(time.RFC3339, text)
	return parsed
}

// tone is the class of a badge: for a record's status, a run's outcome or a candidate's.
func tone(state string) string {
	switch state {
	case "verified", "active", stage3.Completed, "proposed":
		return "good"
	case "provisional", stage3.Running, stage3.Interrupted, "rejected":
		return "warn"
	case "quarantine", stage3.Failed:
		return "bad"
	}
	return ""
}
