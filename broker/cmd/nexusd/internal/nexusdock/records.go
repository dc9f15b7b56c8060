package nexusdock

func records(from *folder, overwrite bool) (items []item) {
	from.walk(recordsDir, func(name string) bool {
		if !isJSONIn(recordsDir, name) {
			return false
		}
		items = append(items, item{from, name, "/v1/evolution/import", &from.report.Evolution,
			func(f file) (map[string]any, error) {
				record, err := f.object()
				return map[string]any{"record": record, "overwrite": overwrite}, err
			}})
		return true
	})
	return items
}
