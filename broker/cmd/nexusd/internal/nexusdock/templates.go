package nexusdock

import (
	"encoding/json"
	"path"
	"strings"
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
		it := item{from, name, "/v1/workflow/import", &from.report.Workflow, func(f file) (map[string]any, error) {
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
