package nexusdock

import (
	"encoding/json"
	"path"
	"strings"

	"github.com/nexusd/nexusd/broker/cmd/nexusd/internal/routes"
)

func templates(from *folder) (items []item) {
	var names []string
	var interrupted string
	from.walk(".", func(name string) bool {
		switch {
		case isJSONIn(publishedDir, name):
			names = append(names, name)
		case strings.EqualFold(name, intentName):
			interrupted = interruptedPublish(from, name)
		default:
			return false
		}
		return true
	})
	// NexusDock would let that version retire the others, so it goes last.
	var last []item
	for _, name := range names {
		latest := strings.EqualFold(path.Base(name), interrupted)
		it := item{from, name, routes.ImportTemplate.Pattern, &from.report.Workflow,
			func(f file) (map[string]any, error) {
				template, err := f.object()
				return map[string]any{"template": template, "modified": f.modified, "latest": latest}, err
			}}
		if latest {
			last = append(last, it)
		} else {
			items = append(items, it)
		}
	}
	return append(items, last...)
}

// interruptedPublish returns the file name of the version that was being published.
func interruptedPublish(from *folder, name string) string {
	var intent struct{ ID, Version string }
	var object json.RawMessage
	f, err := from.read(name)
	if err == nil {
		object, err = f.object()
	}
	if err == nil && json.Unmarshal(object, &intent) != nil {
		err = problem("Its id and version are not text.")
	}
	if err != nil {
		from.leaveOut(name, causeOf(err))
		return ""
	}
	return intent.ID + "@" + intent.Version + ".json"
}

func records(from *folder, overwrite bool) (items []item) {
	from.walk(recordsDir, func(name string) bool {
		if !isJSONIn(recordsDir, name) {
			return false
		}
		items = append(items, item{from, name, routes.ImportLesson.Pattern, &from.report.Evolution,
			func(f file) (map[string]any, error) {
				record, err := f.object()
				return map[string]any{"record": record, "overwrite": overwrite}, err
			}})
		return true
	})
	return items
}
