package page

import (
	"fmt"
	"html/template"
	"net/url"
	"reflect"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// Funcs are the functions that the console's own templates have, and those of Parse.
func Funcs() template.FuncMap {
	return template.FuncMap{"when": when, "ago": ago, "count": count, "size": size, "link": Link, "copy": copyable}
}

func trusted(format string, texts ...string) template.HTML {
	escaped := make([]any, len(texts))
	for i, text := range texts {
		escaped[i] = template.HTMLEscapeString(text)
	}
	return template.HTML(fmt.Sprintf(format, escaped...)) //nolint:gosec // each text is escaped
}

// when is a time, which the browser shows in its own zone.
func when(t time.Time) template.HTML {
	return trusted(`<time datetime="%s" data-local>%s</time>`, t.UTC().Format(time.RFC3339),
		t.UTC().Format("2 Jan 2006, 15:04 UTC"))
}

func ago(t time.Time) template.HTML {
	words := humanize.Time(t)
	switch since := time.Since(t); {
	case t.IsZero():
		return "never"
	case since > -time.Second && since < time.Minute:
		words = "just now"
	}
	return trusted(`<time datetime="%s">%s</time>`, t.UTC().Format(time.RFC3339), words)
}

func integer(number any) int64 {
	return reflect.ValueOf(number).Convert(reflect.TypeFor[int64]()).Int()
}

// count writes a number, and after it a regular noun if there is one: "1 node", "5,000 nodes".
func count(number any, noun ...string) string {
	n := integer(number)
	words := strings.Join(append([]string{humanize.Comma(n)}, noun...), " ")
	if n != 1 && len(noun) > 0 {
		words += "s"
	}
	return words
}

func size(bytes any) string { return humanize.IBytes(uint64(max(integer(bytes), 0))) }

// Link returns path with a query of alternating names and values. An empty value is left out.
func Link(path string, query ...any) string {
	values := url.Values{}
	for i := 0; i+1 < len(query); i += 2 {
		if value := fmt.Sprint(query[i+1]); value != "" {
			values.Add(fmt.Sprint(query[i]), value)
		}
	}
	return strings.TrimSuffix(path+"?"+values.Encode(), "?")
}

// copyable shows text whole, with a button that copies it. what completes the button's name.
func copyable(what, text string) template.HTML {
	return trusted(`<div class="copy"><pre><code>%s</code></pre>`+
		`<button type="button" class="quiet small" data-copy aria-label="Copy %s">Copy</button></div>`, text, what)
}
